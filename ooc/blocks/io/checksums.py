"""CRC32C of buffers and files, and bytes that end in their own, as Zarr's `crc32c` codec stores them."""

from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np

CHECKSUM_BYTES = 4
# The library holds the GIL for a whole call, and this much takes 0.05 ms.
_PIECE = 2**19
# The CRC32C of any bytes followed by their own.
_RESIDUE = 0x48674BC7


def crc32c(data: np.ndarray, checksum: int = 0) -> int:
    """Of a vector of bytes, carrying on from the `checksum` of the bytes before them."""
    for start in range(0, len(data), _PIECE):
        checksum = google_crc32c.extend(checksum, data[start : start + _PIECE])
    return checksum


def file_crc32c(file: Any, spans: Iterable[tuple[int, int]]) -> int | None:
    """Of the spans (offset, length) of a file; None if it ends before they do."""
    checksum = 0
    for offset, length in spans:
        file.seek(offset)
        while length:
            if not (piece := file.read(min(length, _PIECE))):
                return None
            checksum, length = google_crc32c.extend(checksum, piece), length - len(piece)
    return checksum


def checksum_bytes(checksum: int) -> bytes:
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def with_checksum(pieces: Iterable[np.ndarray]) -> Iterator[Any]:
    checksum = 0
    for piece in pieces:
        checksum = crc32c(piece, checksum)
        yield piece
    yield checksum_bytes(checksum)


def without_checksum(data: np.ndarray) -> np.ndarray:
    """Raises ValueError unless `data` ends in the checksum of the rest."""
    if len(data) < CHECKSUM_BYTES or crc32c(data) != _RESIDUE:
        raise ValueError("its CRC32C checksum does not match")
    return data[:-CHECKSUM_BYTES]


def ends_in_checksum(file: Any, offset: int, length: int) -> bool:
    return file_crc32c(file, [(offset, length)]) == _RESIDUE
