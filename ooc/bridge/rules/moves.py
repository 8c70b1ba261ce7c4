"""Rules for the primitives that rearrange, join or make arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ooc import graph
from ooc.bridge.equations import Equation, Rule, result_dtype, result_shape
from ooc.bridge.rules.pointwise import choose
from ooc.graph import Node
from ooc.ops.core import cast
from ooc.ops.movement import rearranging, shapes
from ooc.ops.movement.joining import join, within


def _reshape(equation: Equation, x: Node) -> Node:
    order = equation.params["dimensions"]
    return graph.reshape(x if order is None else graph.transpose(x, order), result_shape(equation))


def _slice(equation: Equation, x: Node) -> Node:
    p = equation.params
    bounds = zip(p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim, strict=True)
    return graph.sliced(x, list(itertools.starmap(range, bounds)))


def _split(equation: Equation, x: Node) -> list[Node]:
    edges = itertools.pairwise([0, *itertools.accumulate(map(int, equation.params["sizes"]))])
    return [shapes.along(x, equation.params["axis"], slice(*edge)) for edge in edges]


def padded(x: Node, fill: Node, widths: Sequence[Sequence[int]]) -> Node:
    """`x` with `fill` before, after and between its elements on each axis. Negative widths cut."""
    for axis, width in enumerate(widths):
        before, after, between = map(int, width)
        if not any(width):
            continue
        step = between + 1
        length = max(x.shape[axis] * step - between, 0)
        total = before + length + after
        shape = (*x.shape[:axis], total, *x.shape[axis + 1 :])
        start, stop = max(before, 0), min(before + length, total)
        kept = range(start + (before - start) % step, stop, step)
        if not kept or not x.size:
            x = graph.broadcast(fill, shape)
            continue
        x = rearranging.repeat_each(x, step, axis) if between else x
        x = shapes.along(x, axis, slice(start - before, stop - before))
        x = join([start, x, total - stop], axis, x.dtype)
        x = x if len(kept) == total else choose(within(shape, axis, kept), x, fill)
    return x


def stacked(parts: Sequence[Node], axis: int) -> Node:
    return join([shapes.expand_dims(part, axis) for part in parts], axis, parts[0].dtype)


def _iota(equation: Equation) -> Node:
    shape, axis = result_shape(equation), int(equation.params["dimension"])
    return graph.view(cast(graph.iota((shape[axis],)), result_dtype(equation)), [axis], shape)


def _integers(values: Sequence[int]) -> list[int]:
    # NumPy's integers have a `repr` of their own, which would end up in digests.
    return np.asarray(values, int).tolist()


RULES: dict[str, Rule] = {
    "broadcast_in_dim": lambda e, x: graph.view(
        x, _integers(e.params["broadcast_dimensions"]), result_shape(e)
    ),
    "concatenate": lambda e, *parts: join(parts, int(e.params["dimension"]), result_dtype(e)),
    "empty": lambda e: graph.broadcast(graph.constant(0, result_dtype(e)), result_shape(e)),
    "iota": _iota,
    "pad": lambda e, x, fill: padded(x, fill, e.params["padding_config"]),
    "reshape": _reshape,
    "rev": lambda e, x: shapes.flip(x, _integers(e.params["dimensions"])),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda e, x: graph.reshape(x, result_shape(e)),
    "stack": lambda e, *parts: stacked(parts, int(e.params["axis"])),
    "tile": lambda e, x: rearranging.tile(x, _integers(e.params["reps"])),
    "transpose": lambda e, x: graph.transpose(x, e.params["permutation"]),
    "unstack": lambda e, x: shapes.unstack(x, axis=int(e.params["axis"])),
}
