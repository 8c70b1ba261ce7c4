"""Count what a job reads only for checksums.

A chunk with a checksum is read whole when a job first meets it, even if the tile takes only a part. That
happens once, however many passes and stages follow, so it is no part of the price of any one of them.
"""

from __future__ import annotations

import math
from collections import Counter

from ooc import graph
from ooc.blocks.boxes import ceil_div
from ooc.blocks.reader import Reader
from ooc.graph import Node
from ooc.scheduler.planning.tile_costs import Problem
from ooc.scheduler.reading.costs import read_cost
from ooc.scheduler.reading.overlap_costs import is_boxes_of_chunks
from ooc.scheduler.stage import Stage


class ChecksumReads:
    """Takes the stages of one job in order."""

    def __init__(self) -> None:
        self._met: set[Node] = set()
        # For the readers under an input, how many of their bytes have been checked.
        self._checked: Counter[frozenset[str]] = Counter()

    def extra_bytes(self, stage: Stage, problem: Problem) -> int:
        extra = 0.0
        for load in (load for phase in stage.program.phases for load in phase.loads):
            node = stage.inputs[load.input]
            readers = [reader for reader in graph.readers([node]) if reader.layout.checked]
            if not readers or node in self._met:
                continue
            self._met.add(node)
            source, tile, rates = problem.inputs[load.input], stage.tiling.tile, problem.machine.rates
            cost = read_cost(source, load.tile_shape(tile), rates)
            if load.windows and is_boxes_of_chunks(source):
                # What overlapping tiles read for checksums is in their own price.
                cost = cost._replace(checking_bytes=0)
            key = frozenset(reader.token for reader in readers)
            fresh = min(round(cost.checked_bytes), sum(map(_stored_bytes, readers)) - self._checked[key])
            if fresh > 0:
                self._checked[key] += fresh
                extra += cost.checking_bytes * fresh / cost.checked_bytes
        return round(extra)


def _stored_bytes(reader: Reader) -> int:
    chunk = reader.layout.chunk
    return math.prod(map(ceil_div, reader.shape, chunk)) * math.prod(chunk) * reader.dtype.itemsize
