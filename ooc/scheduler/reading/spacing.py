"""Tell from a sample whether the positions of a gather stay close together."""

from __future__ import annotations

import numpy as np

from ooc.blocks.boxes import ceil_div
from ooc.blocks.memory import IotaReader, MemoryReader
from ooc.graph import Node, Slice, Source

_SAMPLE, _WINDOWS, _WINDOW = 4096, 9, 4096
# Positions that cross their whole range more often than this count as scattered.
_MOST_SWEEPS = 8


def known_spacing(positions: Node) -> float | None:
    """How far the positions move for each one, on average. None if they are scattered or not at hand."""
    steps = range(positions.size)
    if isinstance(positions, Slice):
        steps, positions = positions.ranges[0], positions.operands[0]
    if not isinstance(positions, Source):
        return None
    reader = positions.reader
    if isinstance(reader, MemoryReader):
        return _sampled(reader.array[steps.start :: steps.step][: len(steps)])
    spacing = 1 if isinstance(reader, IotaReader) else reader.spacing
    return spacing and max(spacing * abs(steps.step), 1)


def _sampled(positions: np.ndarray) -> float | None:
    count = len(positions)
    sample = positions[:: ceil_div(count, _SAMPLE)].astype(np.int64)
    if sample.min() < 0 <= sample.max():
        return None
    travel, reach = float(np.abs(np.diff(sample)).sum()), float(np.ptp(sample))
    if count > _SAMPLE:
        # Evenly spaced draws miss what happens between them, as in the positions of a transpose.
        starts = np.linspace(0, count - _WINDOW, _WINDOWS).astype(np.int64)
        spreads = [
            int(window.max()) - int(window.min()) for window in (positions[i : i + _WINDOW] for i in starts)
        ]
        local = float(np.median(spreads)) * count / _WINDOW
        travel = local if local > 2 * travel else travel
    if travel > reach * (_MOST_SWEEPS if count > _SAMPLE else 1):
        return None
    return max(travel / max(count - 1, 1), 1)
