"""Estimate what `fetch` costs for a tile shape, from shapes and layouts alone."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc import graph
from ooc.blocks.boxes import Shape, ceil_div
from ooc.blocks.io.blobs import Blob, RemoteBlob
from ooc.blocks.memory import MemoryReader
from ooc.blocks.reader import Layout
from ooc.graph import Concat, Gather, Node, Reshape, Slice, Source, View
from ooc.scheduler.rates import Rates
from ooc.scheduler.reading.fetch import GAP_BYTES, SHORT_RUN, grid
from ooc.work import Work

# Positions are int64, and sorting and splitting them takes several copies.
_BYTES_PER_POSITION = 56
# Gaps count only for tiles of this size or more. Reading a smaller one is all overhead, whatever its bytes.
_TILE_WITH_GAPS = 2**16
# The pattern in which tiles cut chunks is worked out for this many of either, which stand for the rest.
_MOST_PIECES = 1024


@dataclass(frozen=True)
class Profile:
    """A readable node without its data, so that equal problems share one search for tiles."""

    kind: type[Node]
    shape: Shape
    itemsize: int
    grid: Shape
    details: tuple
    operands: tuple[Profile, ...] = ()
    remote: bool = False
    # The largest `Layout.workspace` under it.
    workspace: int = 0


class Cost(NamedTuple):
    """Of reading every tile once."""

    seconds: float
    stored_bytes: float
    # Temporaries while one tile is read.
    workspace: int


class _Span(NamedTuple):
    """How one axis is read: `total` positions, `tile` at a time, `step` apart on average."""

    total: int
    tile: int
    step: float = 1
    # None if unknown.
    start: int | None = 0


def profile(node: Node) -> Profile:
    head = type(node), node.shape, node.dtype.itemsize, grid(node)
    if isinstance(node, Source):
        layout = node.reader.layout
        return Profile(*head, (layout,), (), layout.latency > 0, layout.workspace)
    operands: tuple[Node, ...] = node.operands
    if isinstance(node, Concat):
        operands, shares = _typical_parts(node)
        details: tuple = node.axis, shares
    elif isinstance(node, Gather):
        details = node.axis, known_spacing(operands[1])
    else:
        details = node.parameters()[2:]
    inner = tuple(map(profile, operands))
    return Profile(*head, details, inner, any(p.remote for p in inner), max(p.workspace for p in inner))


def _typical_parts(node: Concat) -> tuple[tuple[Node, ...], tuple[float, ...]]:
    """A few parts that stand for all, each with its share of the joined axis."""
    layouts = {part: [reader.layout for reader in graph.readers([part])] for part in node.operands}
    shares: dict[Node, float] = {}
    for stored in (True, False):
        if alike := [part for part in node.operands if any(x.stored for x in layouts[part]) == stored]:
            share = sum(part.shape[node.axis] for part in alike) / node.shape[node.axis]
            shares[max(alike, key=lambda part: part.size)] = share
    # The part with the largest chunks decides the memory.
    shares.setdefault(max(layouts, key=lambda part: max(x.workspace for x in layouts[part])), 0)
    return tuple(shares), tuple(shares.values())


def known_spacing(positions: Node) -> float | None:
    """The average step between positions, if they are in memory and ascend."""
    if isinstance(positions, Source) and isinstance(positions.reader, MemoryReader):
        sample = positions.reader.array[:: ceil_div(positions.size, 4096)].astype(np.int64)
        if sample[0] >= 0 and (sample[1:] >= sample[:-1]).all():
            return max(float(sample[-1] - sample[0]) / max(positions.size - 1, 1), 1)
    return None


@functools.lru_cache(maxsize=1024)
def read_cost(x: Profile, tile: Shape, rates: Rates) -> Cost:
    if 0 in x.shape:
        return Cost(0, 0, 0)
    return _cost(rates, x, [_Span(size, length) for size, length in zip(x.shape, tile, strict=True)])


def _cost(rates: Rates, x: Profile, spans: list[_Span]) -> Cost:
    tile_bytes = math.prod(span.tile for span in spans) * x.itemsize
    if x.kind is Source:
        return _source_cost(rates, x.details[0], x.shape, x.itemsize, spans)
    inner = x.operands[0]
    if x.kind is Slice:
        moved = [
            _Span(
                s.total,
                s.tile,
                s.step * abs(r.step),
                r.start + s.start if r.step == 1 and s.start is not None else None,
            )
            for s, r in zip(spans, x.details[0], strict=True)
        ]
        return _cost(rates, inner, moved)
    if x.kind is View:
        axes = x.details[0]
        seconds, stored, workspace = _cost(
            rates, inner, [_Span(1, 1) if axis is None else spans[axis] for axis in axes]
        )
        repeats = math.prod(ceil_div(s.total, s.tile) for axis, s in enumerate(spans) if axis not in axes)
        # A transposing copy is about four times as slow as a plain one.
        copying = rates.seconds(Work(copied_bytes=4 * math.prod(s.total for s in spans) * x.itemsize))
        return Cost(seconds * repeats + copying, stored * repeats, workspace + tile_bytes)
    axis = x.details[0]
    span = spans[axis]
    if x.kind is Gather:
        spacing, length = x.details[1], inner.shape[axis]
        step = spacing * span.step if spacing else max(length / span.tile, 1.01)
        values = _cost(
            rates, inner, [*spans[:axis], _Span(span.total, span.tile, step, None), *spans[axis + 1 :]]
        )
        positions = _cost(rates, x.operands[1], [span])
        repeats = math.prod(ceil_div(s.total, s.tile) for s in spans) // ceil_div(span.total, span.tile)
        return Cost(
            values.seconds + repeats * positions.seconds,
            values.stored_bytes + repeats * positions.stored_bytes,
            values.workspace + positions.workspace + 2 * tile_bytes + _BYTES_PER_POSITION * span.tile,
        )
    if x.kind is Concat:
        costs = []
        for part, share in zip(x.operands, x.details[1], strict=True):
            total = min(span.total, max(int(part.shape[axis] / span.step), 1))
            start = 0 if span.start == 0 and (total % span.tile == 0 or span.tile % total == 0) else None
            own = _Span(total, min(span.tile, total), span.step, start)
            costs.append(
                (share * span.total / total, _cost(rates, part, [*spans[:axis], own, *spans[axis + 1 :]]))
            )
        seconds = sum(scale * cost.seconds for scale, cost in costs)
        stored = sum(scale * cost.stored_bytes for scale, cost in costs)
        workspace = max(cost.workspace for _, cost in costs) + tile_bytes
        return Cost(seconds, stored, workspace + (span.step != 1) * _BYTES_PER_POSITION * span.tile)
    assert x.kind is Reshape
    return _reshape_cost(rates, x, spans, tile_bytes)


def _reshape_cost(rates: Rates, x: Profile, spans: list[_Span], tile_bytes: int) -> Cost:
    (axis, consumed, produced), inner = x.details, x.operands[0]
    regrouped, new = spans[axis : axis + produced], x.shape[axis : axis + produced]
    old = inner.shape[axis : axis + consumed]
    total, tile = math.prod(s.total for s in regrouped), math.prod(s.tile for s in regrouped)
    run = 1
    for i in reversed(range(produced)):
        if regrouped[i].step != 1:
            break
        run *= regrouped[i].tile
        if regrouped[i].tile != new[i]:
            break
    by_positions = run < tile and (run == 1 or tile_bytes // x.itemsize * run // tile < SHORT_RUN)
    if by_positions and consumed == 1:
        reach = 1 + sum((s.tile - 1) * s.step * math.prod(new[i + 1 :]) for i, s in enumerate(regrouped))
        source, share = [_Span(total, tile, max(reach / tile, 1.01), None)], 1.0
    else:
        source, left = [], run
        for size in reversed(old):
            aligned = left <= 1 or size % left == 0 or left % size == 0
            source.insert(0, _Span(size, max(min(left, size), 1), 1, 0 if aligned else None))
            left //= size
        share = total / math.prod(old)
    seconds, stored, workspace = _cost(rates, inner, [*spans[:axis], *source, *spans[axis + produced :]])
    if by_positions:
        workspace += 2 * tile_bytes + (_BYTES_PER_POSITION + 24 * consumed) * tile
        tiles = math.prod(s.total for s in spans) / (tile_bytes / x.itemsize)
        seconds += rates.seconds(Work(located_elements=tiles * tile)) / share
    return Cost(seconds * share, stored * share, workspace + tile_bytes)


def _overlaps(span: _Span, chunk: int, size: int) -> tuple[float, float]:
    """How often a tile meets a chunk along one axis, and how many elements those chunks hold in all."""
    tiles, chunks = ceil_div(span.total, span.tile), ceil_div(size, chunk)
    if span.step == 1 and span.start is not None:
        low, high = span.start // chunk, ceil_div(span.start + span.total, chunk)
        common = math.gcd(span.tile, chunk)
        shared = (span.total - 1) // (span.tile * chunk // common) if span.start % common == 0 else 0
        count = tiles + (high - low) - 1 - shared
        return count, count * (min(high * chunk, size) - low * chunk) / (high - low)
    met = tiles * min(1 + (span.tile - 1) * span.step / chunk, span.tile, chunks)
    return met, met * size / chunks


def _source_cost(rates: Rates, layout: Layout, shape: Shape, itemsize: int, spans: list[_Span]) -> Cost:
    selected = math.prod(span.total for span in spans) * itemsize
    tile_bytes = math.prod(span.tile for span in spans) * itemsize
    listed = [span for span in spans if span.step != 1]
    workspace = (2 * tile_bytes + _BYTES_PER_POSITION * sum(span.tile for span in spans)) if listed else 0
    picking = rates.seconds(Work(picked_elements=selected / itemsize)) if listed else 0
    overlaps = [_overlaps(*axis) for axis in zip(spans, layout.chunk, shape, strict=True)]
    pieces = math.prod(count for count, _ in overlaps)

    # Walk outwards from the last axis, through gaps while they are short, to find the unbroken runs.
    run, stride, covered, runs, broken = float(itemsize), itemsize, float(itemsize), 1.0, False
    for span, chunk, (count, _) in reversed(list(zip(spans, layout.chunk, overlaps, strict=True))):
        length = span.total / count
        if not broken and span.step * stride - run <= (GAP_BYTES if span.step != 1 else 0):
            run += (min(length, chunk / span.step) - 1) * span.step * stride if length > 1 else 0
            covered *= span.total * (min(span.step, chunk / length) if length > 1 else 1)
        else:
            broken, runs, covered = True, runs * length, covered * span.total
        stride *= chunk

    if not layout.stored and not layout.indivisible:
        seconds = rates.seconds(Work(copied_bytes=selected, copied_pieces=pieces, copied_rows=pieces * runs))
        return Cost(seconds + picking, 0, workspace + layout.workspace)
    chunk_bytes = math.prod(elements for _, elements in overlaps) * itemsize
    seconds = rates.seconds(Work(chunk_reads=pieces)) + pieces * layout.latency / rates.remote_requests
    if layout.indivisible:
        covered = chunk_bytes
        seconds += rates.seconds(Work(read_bytes=covered, decoded_bytes=covered))
        workspace += math.prod(layout.chunk) * itemsize if listed else 0
    else:
        # Where the runs are short, a reader takes the gaps between them too, and copies the runs out.
        by_runs = rates.seconds(Work(requests=pieces * runs, read_bytes=covered))
        seconds += min(
            by_runs + pieces * runs * layout.latency, rates.seconds(Work(read_bytes=1.1 * chunk_bytes))
        )
        covered *= _with_gaps(layout, itemsize, spans)
    # Readers may stage a strided piece in a buffer of the tile's size.
    staged = 0 if runs <= 1 and pieces == math.prod(ceil_div(s.total, s.tile) for s in spans) else tile_bytes
    return Cost(seconds + picking, covered if layout.stored else 0, workspace + layout.workspace + staged)


def _with_gaps(layout: Layout, itemsize: int, spans: list[_Span]) -> float:
    """Bytes read for each byte wanted, where a reader takes the short gaps between a tile's rows too.

    The first 1100 columns of a file with 2048 float32 to a row leave gaps of 3792 bytes, so all is read.
    """
    if math.prod(span.tile for span in spans) * itemsize < _TILE_WITH_GAPS:
        return 1
    stride, max_gap = itemsize, (RemoteBlob if layout.latency else Blob).max_gap
    for axis in range(len(spans) - 1, 0, -1):
        span, outer, chunk = spans[axis], spans[axis - 1], layout.chunk[axis]
        if span.step != 1 or outer.step != 1 or (rows := min(outer.tile, layout.chunk[axis - 1])) == 1:
            return 1
        start, total = span.start or 0, min(span.total, _MOST_PIECES * min(span.tile, chunk))
        edges = np.union1d([*range(0, total, span.tile), total], range(-start % chunk or chunk, total, chunk))
        if (gaps := chunk - np.diff(edges)).any():
            return 1 + float(gaps[gaps * stride <= max_gap].sum()) / total * (rows - 1) / rows
        stride *= chunk
    return 1
