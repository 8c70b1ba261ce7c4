"""What ooc records about its own stores, under the attribute "ooc" of their metadata.

Other libraries write a store's metadata anew, in their own style, whenever they add an attribute. So a
checksum here is of what the metadata means, and never of its text.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from ooc.errors import CorruptDataError

FORMAT = 1
# Every open reads the metadata, and other libraries show attributes to their users.
_LONGEST_CHUNK_SET = 2**15
_MOST_CHUNKS_IN_SET = 2**27
DISOWN = 'remove the attribute "ooc" from zarr.json, as `del zarr.open_array(path).attrs["ooc"]` does'


def new_facts(write_id: str) -> dict[str, Any]:
    return {"format": FORMAT, "id": write_id}


def own_facts(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attribute "ooc" of v3 metadata; empty if someone else wrote the store."""
    found = fields.get("attributes")
    facts = found.get("ooc") if isinstance(found, dict) else None
    return facts if isinstance(facts, dict) else {}


def check_format(facts: Mapping[str, Any], name: str) -> None:
    if facts.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{name} is in ooc's format {facts['format']!r}, and this release reads format {FORMAT}. "
            "Upgrade to a newer ooc."
        )


def checksum_of(*values: Any) -> str:
    """Eight hexadecimal digits for a list of JSON values. Stores depend on it, so it never changes."""
    return f"{zlib.crc32(json.dumps(values, sort_keys=True, separators=(',', ':')).encode()):08x}"


def array_checksum(facts: Mapping[str, Any], data_type: str) -> str:
    return checksum_of(data_type, *map(facts.get, ("id", "complete", "shape", "zero_chunks")))


def tree_checksum(facts: Mapping[str, Any]) -> str:
    return checksum_of(facts.get("id"), facts.get("tree"))


def pack_chunk_set(numbers: Iterable[int], count: int) -> str | None:
    """Some of `count` chunks, as a compressed bitmap in text; None if there are none, or it is too long."""
    if count > _MOST_CHUNKS_IN_SET:
        return None
    bitmap = bytearray()
    for number in numbers:
        bitmap = bitmap or bytearray((count + 7) // 8)
        bitmap[number // 8] |= 1 << number % 8
    text = base64.b64encode(zlib.compress(bitmap)).decode()
    return text if bitmap and len(text) <= _LONGEST_CHUNK_SET else None


def unpack_chunk_set(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), _MOST_CHUNKS_IN_SET // 8)


def in_chunk_set(bitmap: bytes, number: int) -> bool:
    return number // 8 < len(bitmap) and bool(bitmap[number // 8] >> number % 8 & 1)


def saved_tree(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The facts about a group that `save` or a recorder wrote; None for anything else."""
    facts = own_facts(fields)
    return facts if fields.get("node_type") == "group" and "tree" in facts else None


def check_tree(fields: Mapping[str, Any], name: str) -> None:
    """Raise if a group's metadata describes a tree other than the one that was saved."""
    facts = own_facts(fields)
    check_format(facts, name)
    if fields.get("node_type") == "group" and facts.get("checksum", found := tree_checksum(facts)) != found:
        raise CorruptDataError(
            f"The description of the tree in {name} is malformed or altered: its checksum does not match. "
            "Restore its zarr.json, or open each array with ooc.open(path, key=...)."
        )


def members_of(tree: Any) -> set[str]:
    """The names of the arrays in the description of a saved tree."""
    names, stack = set(), [tree]
    while stack:
        part = stack.pop()
        if isinstance(part, list):
            stack.extend(part)
        elif isinstance(part, dict):
            stack.extend(part.values())
            if isinstance(part.get("array"), str):
                names.add(part["array"])
    return names
