"""Translate `compressor=` into a codec of Zarr v3, and that codec into a function."""

from collections.abc import Callable, Mapping
from typing import Any

import numcodecs
import numpy as np
from numcodecs.abc import Codec

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 3, "checksum": False},
    "gzip": {"level": 5},
    "blosc": {"cname": "zstd", "clevel": 5, "shuffle": "shuffle", "blocksize": 0},
}
# Zarr v3 has these only inside Blosc.
_IN_BLOSC = ("lz4", "lz4hc", "blosclz", "zlib")
# Extensions that zarr-python reads, and TensorStore does not.
_EXTENSIONS = ("numcodecs.lz4", "numcodecs.zlib", "numcodecs.bz2", "numcodecs.lzma")


def codec_metadata(compressor: Any, dtype: np.dtype) -> dict[str, Any] | None:
    """The entry of `zarr.json` for a name, a codec of zarr or numcodecs, or such an entry."""
    if compressor is None or (isinstance(compressor, str) and compressor.lower() == "none"):
        return None
    name, given = _name_and_settings(compressor)
    if name.removeprefix("numcodecs.") in _DEFAULTS:
        name = name.removeprefix("numcodecs.")
    elif name not in _EXTENSIONS:
        raise ValueError(
            f"compressor={compressor!r} is not a compressor that ooc writes. Pass one of "
            f"{', '.join(map(repr, [*_DEFAULTS, *_IN_BLOSC]))}, "
            "a compressing codec of zarr or numcodecs, or None."
        )
    settings = _DEFAULTS.get(name, {}) | {k: v for k, v in given.items() if v is not None and k != "id"}
    codec = {"name": name, "configuration": settings}
    try:
        if name == "blosc":
            # zarr's codec holds a placeholder until it meets an array.
            settings["typesize"] = dtype.itemsize
            if settings["shuffle"] == numcodecs.Blosc.AUTOSHUFFLE:
                settings["shuffle"] = "bitshuffle" if dtype.itemsize == 1 else "shuffle"
            elif isinstance(settings["shuffle"], int):
                settings["shuffle"] = _SHUFFLES[settings["shuffle"]]
        if name == "zstd" and settings["level"] > 22:
            raise ValueError("the highest level is 22")
        encoder(codec)(np.zeros(16, np.uint8))
    except Exception as error:
        raise ValueError(f"compressor={compressor!r} has settings that do not work: {error}") from error
    return codec


def _name_and_settings(compressor: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(compressor, str):
        name = compressor.lower()
        return ("blosc", {"cname": name}) if name in _IN_BLOSC else (name, {})
    if isinstance(compressor, Codec):
        return f"numcodecs.{compressor.codec_id}", compressor.get_config()
    entry = compressor.to_dict() if hasattr(compressor, "to_dict") else compressor
    if isinstance(entry, Mapping) and isinstance(entry.get("name"), str):
        return entry["name"], entry.get("configuration", {})
    raise TypeError(f'compressor={compressor!r} is neither a name, such as "zstd", nor a codec.')


def encoder(codec: Mapping[str, Any]) -> Callable[[np.ndarray], bytes]:
    settings = dict(codec["configuration"])
    if codec["name"] == "blosc":
        settings["shuffle"] = _SHUFFLES.index(settings["shuffle"])
    return numcodecs.get_codec({"id": codec["name"].removeprefix("numcodecs."), **settings}).encode
