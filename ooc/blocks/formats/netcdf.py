"""The attributes by which netCDF gives stored numbers another meaning, in HDF5 and in Zarr alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# The value of each that changes nothing.
_SCALING = {"scale_factor": 1, "add_offset": 0}


def declared_dtype(stored: np.dtype, attributes: Mapping[str, Any]) -> np.dtype:
    """Classic netCDF has only signed integers, so `_Unsigned` says how their bits are meant."""
    if stored.kind not in "iu" or "_Unsigned" not in attributes:
        return stored
    words = np.ravel(attributes["_Unsigned"]).tolist()
    word = words[0] if len(words) == 1 else ""
    text = word.decode(errors="replace") if isinstance(word, bytes) else str(word)
    kind = {"true": "u", "false": "i"}.get(text.lower(), stored.kind)
    return np.dtype(f"{stored.byteorder}{kind}{stored.itemsize}")


def scaling_caveat(name: str, attributes: Mapping[str, Any]) -> str | None:
    """A warning for packed values. To unpack them would be to do it twice for programs that already do."""
    found = {key: np.ravel(attributes[key]).tolist() for key in _SCALING if key in attributes}
    listed = [f"{key}={values[0]}" for key, values in found.items() if values and values[0] != _SCALING[key]]
    if not listed:
        return None
    return (
        f"{name} has {' and '.join(listed)}, which ooc does not apply: its values are as stored. Use "
        "x * scale_factor + add_offset, or pass ooc.asarray the variable as xarray opens it."
    )
