"""Decode one Zarr chunk: common codecs straight through numcodecs, any other through zarr-python."""

import bz2
import functools
import json
import lzma
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import BFLOAT16
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.strided import crc32c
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
    def from_v2(cls, fields: Mapping[str, Any], chunks: Shape, dtype: np.dtype, name: str) -> "Pipeline":
        order = tuple(range(len(chunks)))[:: {"C": 1, "F": -1}[fields["order"]]]
        configs = [config for config in (*(fields.get("filters") or ()), fields["compressor"]) if config]
        _refuse_objects(configs, name)
        steps = tuple((config["id"], json.dumps(config)) for config in configs[::-1])
        for kind, config in steps:
            if kind not in _DECOMPRESSORS:
                _codec(config)
        return cls(tuple(chunks[axis] for axis in order), order, dtype, steps)

    @classmethod
    def from_v3(
        cls, codecs: Sequence[Any], chunks: Shape, dtype: np.dtype, fill: Any, name: str
    ) -> "Pipeline":
        _refuse_objects(codecs, name)
        rest, steps = list(codecs), []
        while rest:
            kind, settings = named(rest[-1])
            plain = kind.removeprefix("numcodecs.")
            if kind != "crc32c" and plain not in _DECOMPRESSORS:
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
            and (not kinds or kinds[-1] == "crc32c" or kinds[-1] in _DECOMPRESSORS)
        )

    @functools.cached_property
    def max_stored(self) -> int:
        """No intact chunk is longer."""
        if self.raw:
            return self.nbytes + 4 * len(self.steps)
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
                    data = _strip_checksum(data)
                elif kind not in _DECOMPRESSORS:
                    data = _as_bytes(_codec(config).decode(data))
                elif self.remainder is None and number == len(self.steps):
                    target = None if out is None else out.reshape(-1).view(np.uint8)
                    data = _DECOMPRESSORS[kind](data, config, self.nbytes, target)
                    if out is not None and data is target:
                        return out
                else:
                    data = _DECOMPRESSORS[kind](data, config, self.max_stored, None)
            if self.remainder is not None:
                return np.asarray(_one_chunk_array(self.remainder, data)[...]).view(self.dtype)
            if len(data) != self.nbytes:
                raise ValueError(f"it holds {len(data)} bytes instead of {self.nbytes}")
        except (MemoryError, ImportError):
            raise
        except Exception as error:
            # Every codec has its own kinds of error.
            raise CorruptDataError(f"{name} is damaged: {error}.") from None
        return data.view(self.dtype).reshape(self.shape)


def _refuse_objects(codecs: Any, name: str) -> None:
    """These codecs make Python objects, and one of them would run whatever the file says."""
    pending = [codecs]
    while pending:
        item = pending.pop()
        if isinstance(item, str) and item.lower().removeprefix("numcodecs.").startswith(_OBJECT_CODECS):
            raise MalformedError(
                f"{name} uses the codec {item!r}, which is for object data and is never run."
            )
        if isinstance(item, dict | list | tuple):
            pending.extend(item.values() if isinstance(item, dict) else item)


@functools.lru_cache(maxsize=64)
def _codec(config: str) -> Any:
    import numcodecs

    settings = json.loads(config)
    try:
        return numcodecs.get_codec(settings)
    except ValueError:
        raise NotImplementedError(f"the codec {settings['id']!r} (not installed)") from None


def _one_chunk_metadata(codecs: list[Any], chunks: Shape, dtype: np.dtype, fill: Any) -> str:
    if dtype == BFLOAT16:
        fill = int(fill, 16) if str(fill).startswith("0x") else np.array(float(fill), dtype).view("u2").item()
    return json.dumps(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": chunks,
            "data_type": "uint16" if dtype == BFLOAT16 else dtype.name,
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


def _as_bytes(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def _strip_checksum(data: np.ndarray) -> np.ndarray:
    if len(data) < 4 or crc32c(data[:-4]) != int.from_bytes(data[-4:].tobytes(), "little"):
        raise ValueError("its CRC32C checksum does not match")
    return data[:-4]


def _into(data: np.ndarray, config: str, size: int, limit: int, out: np.ndarray | None) -> np.ndarray:
    """Decode a stream whose header says that it holds `size` bytes."""
    if size > limit:
        raise ValueError(f"it claims to hold {size} bytes, where {limit} at most are possible")
    if out is None or len(out) != size:
        out = np.empty(size, np.uint8)
    _codec(config).decode(data, out)
    return out


def _blosc(data: np.ndarray, config: str, limit: int, out: np.ndarray | None) -> np.ndarray:
    header = data[:16].tobytes()
    # Blosc trusts its header, and would read past the end of a truncated chunk.
    if len(header) < 16 or int.from_bytes(header[12:], "little") > len(data):
        raise ValueError("it is truncated")
    return _into(data, '{"id": "blosc"}', int.from_bytes(header[4:8], "little"), limit, out)


def _lz4(data: np.ndarray, config: str, limit: int, out: np.ndarray | None) -> np.ndarray:
    return _into(data, '{"id": "lz4"}', int.from_bytes(data[:4].tobytes(), "little"), limit, out)


def _zstd(data: np.ndarray, config: str, limit: int, out: np.ndarray | None) -> np.ndarray:
    config, size = '{"id": "zstd"}', _zstd_size(data[:18].tobytes())
    if size is not None and size >= limit:
        return _into(data, config, size, limit, out)
    # Several frames, no stated size, or a chunk that is short. numcodecs does not say how much of a
    # buffer it filled, so a first pass only proves that the content is within the limit.
    try:
        _codec(config).decode(data, np.empty(limit, np.uint8))
    except RuntimeError as error:
        if size is not None or "expected to decompress" not in str(error):
            raise
    return _as_bytes(_codec(config).decode(data))


def _zstd_size(header: bytes) -> int | None:
    """The content size in a frame header (RFC 8878, 3.1.1.1), if it states one."""
    if len(header) < 6 or header[:4] != b"\x28\xb5\x2f\xfd":
        return None
    single_segment = header[4] >> 5 & 1
    width = (single_segment, 2, 4, 8)[header[4] >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[header[4] & 3]
    return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2) if width else None


def _streamed(start: Callable[[Mapping[str, Any]], Any]) -> Callable[..., np.ndarray]:
    def decompress(data: Any, config: str, limit: int, out: np.ndarray | None) -> np.ndarray:
        parts: list[bytes] = []
        while len(data):
            stream = start(json.loads(config))
            parts.append(stream.decompress(data, limit + 1))
            limit -= len(parts[-1])
            if limit < 0 or not stream.eof:
                raise ValueError("it is truncated" if limit >= 0 else "it holds more than a chunk")
            data = stream.unused_data
        return _as_bytes(b"".join(parts))

    return decompress


def _start_lzma(settings: Mapping[str, Any]) -> lzma.LZMADecompressor:
    if settings.get("format") == lzma.FORMAT_RAW:
        return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=settings.get("filters"))
    return lzma.LZMADecompressor()


# Each gives at most `limit` bytes, in `out` if it can.
_DECOMPRESSORS: dict[str, Callable[..., np.ndarray]] = {
    "zstd": _zstd,
    "blosc": _blosc,
    "lz4": _lz4,
    "gzip": _streamed(lambda _: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    "zlib": _streamed(lambda _: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    "bz2": _streamed(lambda _: bz2.BZ2Decompressor()),
    "lzma": _streamed(_start_lzma),
}
