"""Safetensors files, and the index of a model that is sharded over several."""

import functools
import os
import re
from dataclasses import dataclass

import numpy as np

from ooc.blocks.dtypes import BFLOAT16, FLOAT8
from ooc.blocks.formats.collection import Collection, inside
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.io.limits import MAX_METADATA_BYTES, MalformedError, checked_shape, parse_json, read_json
from ooc.blocks.io.places import LocalPlace, Place
from ooc.blocks.reader import Reader

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **dict(zip(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), FLOAT8, strict=True)),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
METADATA_KEY = "__metadata__"
_SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")


@dataclass(frozen=True)
class ModelFile(Collection):
    """The tensors of one safetensors file, or of all that an index lists."""

    # What `ooc.save` noted in the header about the leaves of its tree, as JSON.
    notes: str = "{}"


def is_safetensors(start: bytes) -> bool:
    """There is no signature, only a length and then a JSON object."""
    return start[8:9] == b"{" and start[9:10] in b'"} \n' and b"\0" in start[:8]


def safetensors_collection(place: Place) -> ModelFile:
    version = place.version()
    with place.open() as blob:
        start = blob.read(0, 8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            # A model's folder or index leads here by name, whatever the file holds.
            raise ValueError(f"{place.name} is a Git LFS pointer. Fetch the data: git lfs pull.")
        if length > min(version.size - 8, MAX_METADATA_BYTES):
            raise MalformedError(
                f"{place.name} is truncated or malformed: it claims a safetensors header of {length} bytes."
            )
        tensors = parse_json(blob.read(8, length), f"The header of {place.name}")
    metadata = tensors.pop(METADATA_KEY, None)
    notes = metadata.get("ooc", "{}") if isinstance(metadata, dict) else "{}"

    def member(key: str) -> Reader | None:
        if key not in tensors:
            return None
        name = f"{key!r} in {place.name}"
        match tensors[key]:
            case {"dtype": str(label), "shape": sides, "data_offsets": [int(start), int(stop)]} if start >= 0:
                pass
            case _:
                raise MalformedError(f"{name} has a malformed entry in the header.")
        if label not in DTYPES:
            raise TypeError(f"{name} has dtype {label[:20]}, which ooc does not support. Convert it to BF16.")
        dtype = DTYPES[label]
        shape = checked_shape(sides, dtype.itemsize, name)
        if stop - start != np.prod(shape, dtype=np.int64) * dtype.itemsize:
            raise MalformedError(f"{name} is malformed: {stop - start} bytes do not make the shape {shape}.")
        return FlatReader(place, version, 8 + length + start, shape, dtype, name=name)

    return ModelFile(place.name, lambda group: inside(tensors, group), member, notes=notes)


def is_index(file: Place, start: bytes) -> bool:
    is_json = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    if not is_json or file.version().size > MAX_METADATA_BYTES:
        return False
    try:
        return isinstance(read_json(file).get("weight_map"), dict)
    except MalformedError:
        # Other text begins with a brace too, such as JSON Lines.
        if b'"weight_map"' in start or file.address.endswith(".index.json"):
            raise
        return False


def open_model_folder(folder: Place) -> ModelFile | None:
    """A model as Hugging Face's libraries save it. Over a network, the looking would slow every open."""
    if not isinstance(folder, LocalPlace) or not os.path.isdir(folder.address):
        return None
    if found := usual_model(folder):
        return found
    # Adapters, diffusion models and others have names of their own.
    names = sorted(name for name in os.listdir(folder.address) if not name.startswith("."))
    for usual, opened in _USUAL.items():
        files = [name for name in names if name.endswith(usual.removeprefix("model"))]
        if len(files) > 1 or any(map(_SHARD.search, files)):
            raise ValueError(
                f"{folder.name} holds {', '.join(files[:8])}, and no one index that lists a model's files. "
                "Pass the path of one file."
            )
        if files:
            return opened(folder.child(files[0]))
    return None


def usual_model(folder: Place) -> ModelFile | None:
    """The model under one of the usual names in `folder`, which needs no listing."""
    for name, opened in _USUAL.items():
        try:
            (file := folder.child(name)).version()
        except FileNotFoundError:
            continue
        return opened(file)
    return None


def index_collection(place: Place) -> ModelFile:
    """The index's "weight_map" leads from each tensor to the file beside it that holds it."""
    files = read_json(place).get("weight_map")
    if not isinstance(files, dict):
        raise MalformedError(f'{place.name} is malformed: it has no "weight_map".')
    shard = functools.cache(lambda filename: safetensors_collection(place.parent().child(filename)))

    def member(key: str) -> Reader | None:
        if key not in files:
            return None
        filename = files[key]
        if not isinstance(filename, str) or not filename or {"", ".."} & set(filename.split("/")):
            raise MalformedError(f"{place.name} puts {key!r} in {filename!r}, which is not a file beside it.")
        if (reader := shard(filename).member(key)) is None:
            raise MalformedError(f"{place.name} puts {key!r} in {filename!r}, which has no such tensor.")
        return reader

    return ModelFile(place.name, lambda group: inside(files, group), member)


_USUAL = {"model.safetensors.index.json": index_collection, "model.safetensors": safetensors_collection}
