"""Zarr's compressors: their entry in the metadata, compressing, and decompressing within a limit."""

import bz2
import enum
import functools
import json
import lzma
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ooc.blocks.io.strided import as_bytes

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_AUTOSHUFFLE = -1
# Zarr v3 has these only inside Blosc.
_IN_BLOSC = ("lz4", "lz4hc", "blosclz", "zlib")
# The compressors in Zarr's specification. Each setting has its default, and the values that the
# specification allows. numcodecs compresses with others too, but other libraries refuse the metadata.
_SETTINGS: dict[str, dict[str, tuple[Any, range | tuple]]] = {
    "zstd": {"level": (3, range(-(2**17), 23)), "checksum": (False, (False, True))},
    "gzip": {"level": (5, range(10))},
    "blosc": {
        "cname": ("zstd", ("zstd", *_IN_BLOSC, "snappy")),
        "clevel": (5, range(10)),
        "shuffle": ("shuffle", _SHUFFLES),
        "blocksize": (0, range(2**29 + 1)),
        "typesize": (1, range(1, 256)),
    },
}
# Extensions that zarr-python reads, by handing their settings to numcodecs, and TensorStore does not.
_EXTENSIONS = ("numcodecs.lz4", "numcodecs.zlib", "numcodecs.bz2", "numcodecs.lzma")


class MissingCodecError(Exception):
    """No installed package provides the codec that the message names."""


def codec_metadata(compressor: Any, dtype: np.dtype) -> dict[str, Any] | None:
    """The entry of `zarr.json` for a name, a codec of zarr or numcodecs, or such an entry."""
    if compressor is None or (isinstance(compressor, str) and compressor.lower() == "none"):
        return None
    name, given = _name_and_settings(compressor)
    if name.removeprefix("numcodecs.") in _SETTINGS:
        name = name.removeprefix("numcodecs.")
    elif name not in _EXTENSIONS:
        raise ValueError(
            f"compressor={compressor!r} is not a compressor that ooc writes. Pass one of "
            f"{', '.join(map(repr, [*_SETTINGS, *_IN_BLOSC]))}, "
            "a compressing codec of zarr or numcodecs, or None."
        )
    try:
        # Through JSON, which turns NumPy's scalars and zarr's enumerations into what will be stored.
        plain = json.loads(json.dumps(dict(given), allow_nan=False, default=_plain))
        settings = {key: value for key, value in plain.items() if value is not None and key != "id"}
        codec = {"name": name, "configuration": _specified(name, settings, dtype)}
        trial = np.arange(64, dtype=np.uint8)
        decompress = DECOMPRESSORS[name.removeprefix("numcodecs.")]
        decompress(compress(codec, trial), json.dumps(settings), trial.size, None)
    except Exception as error:
        raise ValueError(f"compressor={compressor!r} has settings that do not work: {error}") from error
    return codec


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | enum.Enum):
        return value.item() if isinstance(value, np.generic) else value.value
    raise TypeError(f"{value!r} cannot be stored as JSON")


def _specified(name: str, given: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The settings as Zarr's specification spells them."""
    if name not in _SETTINGS:
        return given
    if unknown := given.keys() - _SETTINGS[name].keys():
        raise ValueError(f"{name} has no setting {min(unknown)!r}")
    settings = {key: default for key, (default, _) in _SETTINGS[name].items()} | given
    if name == "gzip" and settings["level"] == zlib.Z_DEFAULT_COMPRESSION:
        settings["level"] = 6
    if name == "blosc":
        # zarr's codec holds a placeholder until it meets an array.
        settings["typesize"] = dtype.itemsize
        numbered = {_AUTOSHUFFLE: "bitshuffle" if dtype.itemsize == 1 else "shuffle"} | dict(
            enumerate(_SHUFFLES)
        )
        settings["shuffle"] = numbered.get(settings["shuffle"], settings["shuffle"])
    for key, (_, allowed) in _SETTINGS[name].items():
        if not isinstance(settings[key], type(allowed[0]) | int) or settings[key] not in allowed:
            choice = (
                f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
            )
            raise ValueError(f"{key} must be {choice}, not {settings[key]!r}")
        # True equals 1, but a reader of JSON tells them apart.
        settings[key] = allowed[allowed.index(settings[key])]
    return settings


def _name_and_settings(compressor: Any) -> tuple[str, Mapping[str, Any]]:
    from numcodecs.abc import Codec

    if isinstance(compressor, str):
        name = compressor.lower()
        return ("blosc", {"cname": name}) if name in _IN_BLOSC else (name, {})
    if isinstance(compressor, Codec):
        return f"numcodecs.{compressor.codec_id}", compressor.get_config()
    entry = compressor.to_dict() if hasattr(compressor, "to_dict") else compressor
    if isinstance(entry, Mapping) and isinstance(entry.get("name"), str):
        return entry["name"], entry.get("configuration", {})
    raise TypeError(f'compressor={compressor!r} is neither a name, such as "zstd", nor a codec.')


def compress(codec: Mapping[str, Any], data: np.ndarray) -> np.ndarray:
    settings = {"id": codec["name"].removeprefix("numcodecs."), **codec["configuration"]}
    if codec["name"] == "blosc":
        settings["shuffle"] = _SHUFFLES.index(settings["shuffle"])
    return byte_vector(numcodec(json.dumps(settings)).encode(data))


@functools.lru_cache(maxsize=64)
def numcodec(config: str) -> Any:
    import numcodecs
    from numcodecs.errors import UnknownCodecError

    settings = json.loads(config)
    try:
        return numcodecs.get_codec(settings)
    except (UnknownCodecError, ImportError):
        raise MissingCodecError(repr(settings["id"])) from None


def check_in_blosc(inner: str) -> None:
    """Blosc is built with a choice of compressors, and numcodecs' build leaves out Snappy."""
    from numcodecs import blosc

    if inner not in blosc.list_compressors():
        raise MissingCodecError(f"{inner!r} inside Blosc")


def byte_vector(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return as_bytes(data)
    return np.frombuffer(data, np.uint8)


def _into(data: np.ndarray, config: str, size: int, limit: int, out: np.ndarray | None) -> np.ndarray:
    """Decode a stream whose header says that it holds `size` bytes."""
    if size > limit:
        raise ValueError(f"it claims to hold {size} bytes, where {limit} at most are possible")
    if out is None or len(out) != size:
        out = np.empty(size, np.uint8)
    numcodec(config).decode(data, out)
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
        numcodec(config).decode(data, np.empty(limit, np.uint8))
    except RuntimeError as error:
        if size is not None or "expected to decompress" not in str(error):
            raise
    return byte_vector(numcodec(config).decode(data))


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
        return byte_vector(b"".join(parts))

    return decompress


def _start_lzma(settings: Mapping[str, Any]) -> lzma.LZMADecompressor:
    if settings.get("format") == lzma.FORMAT_RAW:
        return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=settings.get("filters"))
    return lzma.LZMADecompressor()


# Each gives at most `limit` bytes, in `out` if it can.
DECOMPRESSORS: dict[str, Callable[..., np.ndarray]] = {
    "zstd": _zstd,
    "blosc": _blosc,
    "lz4": _lz4,
    "gzip": _streamed(lambda _: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    "zlib": _streamed(lambda _: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    "bz2": _streamed(lambda _: bz2.BZ2Decompressor()),
    "lzma": _streamed(_start_lzma),
}
