"""Rules for the primitives that slide a window over an array: convolutions, pools and their gradients.

Each has two forms. Where one example fits, its spatial axes are whole and the kernel does the padding, so
that it fuses with what comes before. Otherwise the operand is padded as it is read, in overlapping tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun

from ooc import graph
from ooc.blocks.boxes import Shape, ceil_div
from ooc.bridge import fallback
from ooc.bridge.axis_labels import POOLS, labels_of
from ooc.bridge.equations import Equation, Rule, result_dtype, result_shape
from ooc.bridge.fallback import Origin
from ooc.bridge.rules.moves import padded
from ooc.bridge.rules.pointwise import Parameters, bind
from ooc.graph import Node
from ooc.jobs.deferred import either
from ooc.kernel import Fold, Map, Results, State, Tile, Window
from ooc.ops.reductions.extremes import worst
from ooc.work import Work

# A stage holds its tiles several times: read ahead, in the kernel, and waiting to be written.
_COPIES = 12
# Tiles of fewer channels than this waste most of a vector register.
_FEWEST_CHANNELS = 8


def _tile_bytes(tile: Tile) -> int:
    shapes = [tile.shape, *map(tile.operand_shape, range(len(tile.labels)))]
    return sum(map(math.prod, shapes)) * max(tile.dtypes[0].itemsize, 4)


@dataclass(frozen=True)
class Convolution(Fold):
    """From [example, *positions, group, input] and [*taps, input, group, output].

    It folds the inputs, and the taps too where they outnumber the result's positions, as they do in the
    gradient of a filter.
    """

    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    filter_dilation: Shape
    grouped: bool
    dtype: np.dtype
    origin: Origin = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return "conv_general_dilated"

    @property
    def minds_padding(self) -> bool:
        # XLA may compute groups as one convolution with zeros between them, through which a NaN would pass.
        return self.grouped

    def when_too_large(self, cause: str) -> tuple[str, str]:
        return self.origin.explained(self.name, cause)

    def work(self, tile: Tile) -> Work:
        terms = math.prod(tile.shape) * math.prod(tile.operand_shape(1)[:-2])
        # With few outputs, each term costs as much as a register of them.
        waste = max(_FEWEST_CHANNELS / tile.shape[-1], 1)
        return Work(float_terms=2 * terms * waste, device_bytes=2 * _tile_bytes(tile))

    def scratch(self, tile: Tile) -> int:
        return _tile_bytes(tile)

    def init(self, tile: Tile) -> State:
        return jnp.zeros(tile.shape, summing_type(self.dtype))

    def step(self, tile: Tile, state: State, *operands: jax.Array) -> State:
        x, w = (_zero_padded(tile, operand, i).astype(state.dtype) for i, operand in enumerate(operands))
        spatial = range(len(self.strides))
        channels_last = (0, len(spatial) + 1, *(axis + 1 for axis in spatial))
        made = lax.conv_general_dilated(
            x.reshape(*x.shape[:-2], -1),
            w.reshape(*w.shape[:-2], -1),
            self.strides,
            self.padding,
            self.input_dilation,
            self.filter_dilation,
            lax.ConvDimensionNumbers(
                channels_last, (len(spatial) + 1, len(spatial), *spatial), channels_last
            ),
            feature_group_count=x.shape[-2],
        )
        return state + made.reshape(state.shape)

    def combine(self, first: State, second: State) -> State:
        return first + second

    def finish(self, tile: Tile, state: State) -> jax.Array:
        return state.astype(self.dtype)


def summing_type(dtype: np.dtype) -> np.dtype:
    """In which to add up the products of many tiles."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _zero_padded(tile: Tile, x: jax.Array, operand: int) -> jax.Array:
    for axis, label in enumerate(tile.labels[operand]):
        if label in tile.extents:
            x = jnp.where(lax.broadcasted_iota(np.int32, x.shape, axis) < tile.extents[label], x, 0)
    return x


def _split(x: Node, axis: int, groups: int) -> Node:
    return graph.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _convolution(origin: Origin, equation: Equation, x: Node, w: Node) -> Node | None:
    if not x.size or not w.size:
        return None
    p, shape, dtype = equation.params, result_shape(equation), result_dtype(equation)
    (example, channel, *positions), (output, taken, *taps), order = p["dimension_numbers"]
    groups, spatial = int(p["feature_group_count"] * p["batch_group_count"]), range(len(taps))
    x = graph.transpose(x, [example, *positions, channel])
    if p["batch_group_count"] == 1:
        x = _split(x, x.ndim - 1, groups)
    else:
        x = graph.transpose(_split(x, 0, groups), [*range(1, x.ndim), 0, x.ndim])
    w = _split(graph.transpose(w, [*taps, taken, output]), w.ndim - 1, groups)
    strides, holes, gaps = (
        tuple(map(int, p[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding, lengths = tuple((int(a), int(b)) for a, b in p["padding"]), [shape[axis] for axis in order[2:]]
    read, tap, made = ([(role, axis) for axis in spatial] for role in ("read", "tap", "made"))

    def convolved(x: Node, padding: tuple, holes: Shape, **roles: Any) -> Node:
        result = graph.apply(
            Convolution(strides, padding, holes, gaps, groups > 1, dtype, origin),
            [x, w],
            [["example", *read, "group", "input"], [*tap, "input", "group", "output"]],
            ["example", *made, "group", "output"],
            dtype,
            sizes=dict(zip(made, lengths, strict=True)),
            **roles,
        )
        result = graph.reshape(result, (*result.shape[:-2], shape[order[1]]))
        return graph.view(result, [order[0], *order[2:], order[1]], shape)

    windows, widths = {}, [(0, 0, 0)] * x.ndim
    for i in spatial:
        outputs, filters = Window(strides[i], 1).length(lengths[i]), Window(gaps[i], 1).length(w.shape[i])
        if lengths[i] >= w.shape[i]:
            windows[read[i]] = made[i], Window(strides[i], filters)
        else:
            windows[read[i]] = tap[i], Window(gaps[i], outputs)
        widths[i + 1] = _widths(x.shape[i + 1], padding[i][0], holes[i], outputs + filters - 1)
    whole_taps = [label for label in tap if all(label != followed for followed, _ in windows.values())]
    planes = [x.shape[1:-2], w.shape[:-3], lengths]
    channels = min(groups * max(x.shape[-1], w.shape[-1]), _FEWEST_CHANNELS)
    zero_padded = padded(x, graph.constant(0, x.dtype), widths)
    return either(
        _COPIES * sum(map(math.prod, planes)) * channels * summing_type(dtype).itemsize,
        convolved(x, padding, holes, whole=[*read, *tap]),
        convolved(zero_padded, ((0, 0),) * len(taps), (1,) * len(taps), whole=whole_taps, windows=windows),
    )


def _widths(length: int, before: int, dilation: int, wanted: int) -> tuple[int, int, int]:
    """The padding that gives an axis the length `wanted`."""
    return before, wanted - before - Window(dilation, 1).length(length), dilation - 1


@dataclass(frozen=True)
class Pooling(Map):
    """One of the `POOLS`. A `reduce_window` has an exported reducer, and takes its initial values last."""

    primitive: str
    parameters: Parameters
    origin: Origin = field(compare=False, repr=False)
    fingerprint: str = ""
    reducer: fallback.Module | None = field(default=None, compare=False, repr=False)
    # For a gradient in tiles. On each axis with a count here, so many windows before the tile reach into
    # it, and the result has two axes: the windows, and the positions from one window's start to the next.
    earlier: tuple[int | None, ...] = ()

    @property
    def name(self) -> str:
        return self.primitive

    def when_too_large(self, cause: str) -> tuple[str, str]:
        return self.origin.explained(self.name, cause)

    def work(self, tile: Tile) -> Work:
        p = dict(self.parameters)
        overlap = math.prod(map(ceil_div, p["window_dimensions"], p["window_strides"]))
        return Work(operations=_tile_bytes(tile) * (1 + overlap))

    def scratch(self, tile: Tile) -> int:
        return _tile_bytes(tile) * (3 if self.primitive.startswith("select") else 1)

    def __call__(self, tile: Tile, *operands: jax.Array) -> Results:
        p = dict(self.parameters)
        if reducer := self.reducer:
            count = len(operands) // 2
            return lax.reduce_window(
                operands[:count], operands[count:], lambda a, b: tuple(reducer.call(*a, *b)), **p
            )
        if "select_prim" in p:
            p["select_prim"] = getattr(lax, f"{p['select_prim']}_p")
        result = bind(self.primitive, operands, tuple(p.items()))
        for axis, earlier in enumerate(self.earlier):
            if earlier is not None:
                step = p["window_strides"][axis]
                result = lax.slice_in_dim(result, earlier * step, operands[0].shape[axis] * step, axis=axis)
        return result.reshape(tile.shape)


def _pool(origin: Origin, equation: Equation, *operands: Node) -> Sequence[Node] | None:
    name, shape, x = equation.primitive.name, result_shape(equation), operands[0]
    if not all(operand.size for operand in operands) or equation.params.get("consts"):
        return None
    p = {key: _plain(value) for key, value in equation.params.items() if key not in ("jaxpr", "consts")}
    if any(width < 0 for pair in p["padding"] for width in pair):
        return None
    pooled = [axis for axis, label in enumerate(labels_of(equation)[0]) if label is None]
    dtypes = [v.aval.dtype for v in equation.outvars]
    reducer, fingerprint = None, ""
    if name == "reduce_window":
        function = jaxpr_as_fun(_closed(equation.params["jaxpr"]))
        reducer, fingerprint = fallback.exported(
            function, [((), d) for d in dtypes * 2], [()] * len(operands)
        )

    def labels(role: object) -> list[Any]:
        return [(role, axis) if axis in pooled else axis for axis in range(x.ndim)]

    def applied(given: Sequence[Node], changes: dict, result: list, earlier: tuple = (), **roles: Any) -> Any:
        kernel = Pooling(name, tuple(sorted((p | changes).items())), origin, fingerprint, reducer, earlier)
        own = [labels(i)[: operand.ndim] for i, operand in enumerate(given)]
        return graph.apply_many(kernel, given, own, result, dtypes, **roles)

    whole = applied(operands, {}, labels("made"), sizes={("made", axis): shape[axis] for axis in pooled})
    in_tiles = _scattered_in_tiles if name == "select_and_scatter_add" else _pooled_in_tiles
    tiled = in_tiles(applied, name, p, pooled, shape, operands) if pooled else whole
    planes = sum(math.prod(y.shape[axis] for axis in pooled) for y in (*operands, *whole) if y.ndim)
    needed = _COPIES * planes * min(x.size // math.prod(x.shape[axis] for axis in pooled), _FEWEST_CHANNELS)
    return [either(needed * max(x.dtype.itemsize, 4), *pair) for pair in zip(whole, tiled, strict=True)]


def _plain(value: Any) -> Any:
    """A parameter as Python's own values, which have a faithful `repr`."""
    if isinstance(value, Primitive):
        return value.name
    return tuple(map(_plain, value)) if isinstance(value, Sequence) else int(value)


def _closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())


def _fills(name: str, p: dict, operands: Sequence[Node]) -> Sequence[Node]:
    """What to pad each operand with, so that it changes no window's result."""
    if name == "reduce_window":
        return operands[len(operands) // 2 :]
    zero = graph.constant(0, operands[0].dtype)
    largest = name == "reduce_window_max" or p.get("select_prim") == "ge"
    beaten = graph.constant(worst(operands[-1].dtype, largest), operands[-1].dtype)
    return [zero] if name == "reduce_window_sum" else [zero, beaten][-len(operands) :]


def _pooled_in_tiles(
    applied: Callable[..., Any], name: str, p: dict, pooled: list[int], shape: Shape, operands: Sequence[Node]
) -> Sequence[Node]:
    ndim, fills = len(shape), _fills(name, p, operands)
    windows: dict[tuple[int, int], tuple[int, Window]] = {}
    widths = [(0, 0, 0)] * ndim
    for axis in pooled:
        span = Window(p["window_dilation"][axis], 1).length(p["window_dimensions"][axis])
        window, length = Window(p["window_strides"][axis], span), operands[0].shape[axis]
        windows |= {(i, axis): (axis, window) for i in range(len(fills))}
        widths[axis] = _widths(
            length, p["padding"][axis][0], p["base_dilation"][axis], window.length(shape[axis])
        )
    given = [*(padded(x, fill, widths) for x, fill in zip(operands, fills, strict=False))]
    changes = {"padding": ((0, 0),) * ndim, "base_dilation": (1,) * ndim}
    return applied([*given, *operands[len(fills) :]], changes, list(range(ndim)), windows=windows)


def _scattered_in_tiles(
    applied: Callable[..., Any], name: str, p: dict, pooled: list[int], shape: Shape, operands: Sequence[Node]
) -> Sequence[Node]:
    """The gradient of a maximum. A stride of positions gets its values from the windows that cover it."""
    ndim, fills = len(shape), _fills(name, p, operands)
    widths, earlier = [[(0, 0, 0)] * ndim for _ in operands], list[int | None]([None] * ndim)
    windows, sizes, covered, kept = {}, {}, list(shape), list(map(range, shape))
    for axis in pooled:
        step, span, before = p["window_strides"][axis], p["window_dimensions"][axis], p["padding"][axis][0]
        count, reach = ceil_div(before + shape[axis], step), ceil_div(span, step) - 1
        own = Window(1, reach + 1), Window(step, reach * step + max(span, step))
        for i, start in enumerate((reach, reach * step + before)):
            windows[i, axis] = axis, own[i]
            widths[i][axis] = _widths(operands[i].shape[axis], start, 1, own[i].length(count))
        earlier[axis], sizes["within", axis], covered[axis] = reach, step, count * step
        kept[axis] = range(before, before + shape[axis])
    result = [label for axis in range(ndim) for label in (axis, ("within", axis))[: 1 + (axis in pooled)]]
    given = list(map(padded, operands, fills, widths))
    changes = {"padding": ((0, 0),) * ndim}
    (blocks,) = applied(given, changes, result, tuple(earlier), windows=windows, sizes=sizes)
    return [graph.sliced(graph.reshape(blocks, covered), kept)]


# These take the `Origin` of the equation first.
RULES: dict[str, Rule] = {"conv_general_dilated": _convolution, **dict.fromkeys(POOLS.split(), _pool)}
