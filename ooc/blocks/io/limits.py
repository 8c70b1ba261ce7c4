"""What a header may claim before it is taken for malformed."""

import json
import math
from typing import Any

from ooc.blocks.boxes import Shape
from ooc.blocks.io.places import Place
from ooc.errors import CorruptDataError

MAX_AXES = 32
MAX_ARRAY_BYTES = 2**56
MAX_CHUNK_BYTES = 2**40
MAX_METADATA_BYTES = 2**25
# A parsed value takes some 70 bytes, however short its text.
_MAX_JSON_VALUES = 2_000_000


class MalformedError(CorruptDataError, ValueError):
    """A header that cannot be right. It is a ValueError too, as from NumPy."""


def checked_shape(sides: object, itemsize: int, owner: str, what: str = "shape") -> Shape:
    """`sides` as a shape, or as a chunk shape if `what` says so."""
    least, limit = (0, MAX_ARRAY_BYTES) if what == "shape" else (1, MAX_CHUNK_BYTES)
    if not isinstance(sides, list | tuple) or any(type(side) is not int or side < least for side in sides):
        raise MalformedError(f"{owner} is malformed: its {what} is {repr(sides)[:100]}.")
    if len(sides) > MAX_AXES:
        raise MalformedError(f"{owner} claims a {what} of {len(sides)} axes; the limit is {MAX_AXES}.")
    if math.prod(side or 1 for side in sides) * itemsize > limit:
        raise MalformedError(
            f"{owner} claims the {what} {repr(tuple(sides))[:200]}, which is beyond the limit of "
            f"2**{limit.bit_length() - 1} bytes. Its header is probably damaged."
        )
    return tuple(sides)


def read_json(place: Place) -> dict[str, Any]:
    with place.open() as blob:
        return parse_json(blob.read_all(MAX_METADATA_BYTES).tobytes(), place.name)


def parse_json(text: bytes, owner: str) -> dict[str, Any]:
    if len(text) > MAX_METADATA_BYTES or sum(map(text.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise MalformedError(f"{owner} is too large to be metadata. It is probably damaged.")
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{owner} is malformed: it is not valid JSON ({error}).") from None
    if not isinstance(parsed, dict):
        raise MalformedError(f"{owner} is malformed: it does not hold a JSON object.")
    return parsed
