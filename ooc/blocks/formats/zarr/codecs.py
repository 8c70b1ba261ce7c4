"""The chain of codecs between a chunk's values and its bytes.

ooc writes one chain. It reads any: common codecs straight through numcodecs, others through zarr-python.
"""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import BEYOND_NUMPY
from ooc.blocks.formats.zarr.compressors import (
    DECOMPRESSORS,
    MissingCodecError,
    byte_vector,
    check_in_blosc,
    compress,
    numcodec,
)
from ooc.blocks.io.checksums import CHECKSUM_BYTES, with_checksum, without_checksum
from ooc.blocks.io.strided import padded_pieces
from ooc.errors import CorruptDataError

_OBJECT_CODECS = ("pickle", "msgpack", "json", "vlen")
# Filters may widen elements, at most from one byte to sixteen.
_MAX_WIDENING = 16


def named(entry: Any) -> tuple[str, Mapping[str, Any]]:
    """The name and configuration of an entry of v3 metadata."""
    return (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration") or {})


@dataclass(frozen=True)
class Pipeline:
    # The chunk's shape with its axes as stored, and those axes.
    shape: Shape
    order: Shape
    # In the stored byte order.
    dtype: np.dtype
    # numcodecs configurations as JSON, in the order of decoding.
    steps: tuple[tuple[str, str], ...]
    # Metadata of a one-chunk array, as JSON, for the codecs that `steps` leave to zarr-python.
    remainder: str | None = None

    @classmethod
    def from_v2(cls, fields: Mapping[str, Any], chunks: Shape, dtype: np.dtype) -> "Pipeline":
        order = tuple(range(len(chunks)))[:: {"C": 1, "F": -1}[fields["order"]]]
        configs = [config for config in (*(fields.get("filters") or ()), fields["compressor"]) if config]
        for config in configs:
            _check_codec(config["id"], config)
        steps = tuple((config["id"], json.dumps(config)) for config in configs[::-1])
        return cls(tuple(chunks[axis] for axis in order), order, dtype, steps)

    @classmethod
    def from_v3(cls, codecs: Sequence[Any], chunks: Shape, dtype: np.dtype, fill: Any) -> "Pipeline":
        _check_v3_codecs(codecs)
        rest, steps = list(codecs), []
        while rest:
            kind, settings = named(rest[-1])
            plain = kind.removeprefix("numcodecs.")
            if kind != "crc32c" and plain not in DECOMPRESSORS:
                break
            steps.append((plain, json.dumps({**settings, "id": plain})))
            rest.pop()
        order = axes = tuple(range(len(chunks)))
        *transposes, (last, settings) = map(named, rest)
        if last != "bytes" or any(kind != "transpose" for kind, _ in transposes):
            remainder = _one_chunk_metadata(rest, chunks, dtype, fill)
            _one_chunk_array(remainder, None)
            return cls(chunks, axes, dtype, tuple(steps), remainder)
        for _, transpose in transposes:
            given = transpose["order"]
            permutation = {"C": axes, "F": axes[::-1]}[given] if isinstance(given, str) else given
            if tuple(sorted(permutation)) != axes:
                raise ValueError(f"the transpose order is {given}")
            order = tuple(order[axis] for axis in permutation)
        if {"little": "<", "big": ">"}[settings.get("endian") or "little"] == ">":
            dtype = dtype.newbyteorder(">")
        return cls(tuple(chunks[axis] for axis in order), order, dtype, tuple(steps))

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def outline(self) -> list[Any]:
        """The chain as JSON, without the settings of compressors, which decoding does not depend on."""
        big_endian = self.dtype.str[0] == ">"
        return [self.order, big_endian, [kind for kind, _ in self.steps], self.remainder is not None]

    @functools.cached_property
    def raw(self) -> bool:
        """Whether the elements are stored as they are, perhaps followed by a CRC32C."""
        return self.remainder is None and [kind for kind, _ in self.steps] in ([], ["crc32c"])

    @functools.cached_property
    def simple(self) -> bool:
        """Whether there is nothing but checksums around at most one compressor."""
        kinds = [kind for kind, _ in self.steps]
        return (
            self.remainder is None
            and all(kind == "crc32c" for kind in kinds[:-1])
            and (not kinds or kinds[-1] == "crc32c" or kinds[-1] in DECOMPRESSORS)
        )

    @functools.cached_property
    def max_stored(self) -> int:
        """No intact chunk is longer."""
        if self.raw:
            return self.nbytes + CHECKSUM_BYTES * len(self.steps)
        return self.nbytes * (2 if self.simple else 2 * _MAX_WIDENING) + 4096

    @property
    def workspace(self) -> int:
        """What `decode` and its input take."""
        if self.raw:
            return self.max_stored
        direct = self.simple and self.steps[-1][0] in ("zstd", "blosc", "lz4")
        return self.nbytes * (2 if direct else 3 if self.simple else 4)

    def decode(self, data: np.ndarray, name: str, out: np.ndarray | None = None) -> np.ndarray:
        """The chunk with its axes as stored. It may be decoded into the contiguous `out`, and returned so."""
        try:
            for number, (kind, config) in enumerate(self.steps, 1):
                if kind == "crc32c" and "location" not in config:
                    data = without_checksum(data)
                elif kind not in DECOMPRESSORS:
                    data = byte_vector(numcodec(config).decode(data))
                elif self.remainder is None and number == len(self.steps):
                    target = None if out is None else out.reshape(-1).view(np.uint8)
                    data = DECOMPRESSORS[kind](data, config, self.nbytes, target)
                    if out is not None and data is target:
                        return out
                else:
                    data = DECOMPRESSORS[kind](data, config, self.max_stored, None)
            if self.remainder is not None:
                return np.asarray(_one_chunk_array(self.remainder, data)[...]).view(self.dtype)
            if len(data) != self.nbytes:
                raise ValueError(f"it holds {len(data)} bytes instead of {self.nbytes}")
        except (MemoryError, ImportError, Warning):
            raise
        except Exception as error:
            # Every codec has its own kinds of error.
            raise CorruptDataError(f"{name} is damaged: {error}.") from None
        return data.view(self.dtype).reshape(self.shape)


def _check_codec(kind: str, settings: Mapping[str, Any]) -> None:
    """Refuse a numcodecs codec that cannot run here now, or its first chunk would be taken for damaged."""
    if kind.lower().startswith(_OBJECT_CODECS):
        # These make Python objects, and one of them would run whatever the file says.
        raise NotImplementedError(f"the codec {kind!r} for object data")
    if kind == "blosc":
        check_in_blosc(settings.get("cname", "lz4"))
    elif kind not in DECOMPRESSORS:
        numcodec(json.dumps({**settings, "id": kind}))


def _check_v3_codecs(codecs: Sequence[Any]) -> None:
    for kind, settings in map(named, codecs):
        plain = kind.removeprefix("numcodecs.")
        if kind == "sharding_indexed":
            _check_v3_codecs([*settings["codecs"], *settings.get("index_codecs", ())])
        elif kind != plain or kind in DECOMPRESSORS or kind.lower().startswith(_OBJECT_CODECS):
            _check_codec(plain, settings)
        elif kind not in ("bytes", "transpose", "crc32c"):
            from zarr.registry import get_codec_class

            try:
                get_codec_class(kind)
            except (KeyError, ValueError, ImportError):
                raise MissingCodecError(repr(kind)) from None


def _one_chunk_metadata(codecs: list[Any], chunks: Shape, dtype: np.dtype, fill: Any) -> str:
    if dtype in BEYOND_NUMPY:
        bits = np.dtype(f"u{dtype.itemsize}")
        fill = int(fill, 16) if str(fill).startswith("0x") else np.array(float(fill), dtype).view(bits).item()
        dtype = bits
    return json.dumps(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": chunks,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "fill_value": fill,
            "codecs": codecs,
        }
    )


def _one_chunk_array(metadata: str, data: np.ndarray | None) -> Any:
    import zarr
    from zarr.core.buffer.cpu import Buffer

    fields = json.loads(metadata)
    key = ".".join("0" * len(fields["shape"])) or "0"
    store = zarr.storage.MemoryStore({} if data is None else {key: Buffer.from_array_like(data)})
    return zarr.Array.from_dict(zarr.storage.StorePath(store), fields)


def written_codecs(compressor: Mapping[str, Any] | None) -> list[Any]:
    """The entries of zarr.json for what `encode_chunk` does."""
    little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
    return [little_endian, *([compressor] if compressor else []), {"name": "crc32c"}]


def encode_chunk(
    values: np.ndarray, shape: Shape, dtype: np.dtype, compressor: Mapping[str, Any] | None
) -> Iterator[Any]:
    """The bytes of a chunk of `shape` that holds `values`, and zeros beyond their edge."""
    if not compressor:
        return with_checksum(padded_pieces(values, shape, dtype))
    (padded,) = padded_pieces(values, shape, dtype, math.prod(shape) * dtype.itemsize)
    return with_checksum([compress(compressor, padded)])
