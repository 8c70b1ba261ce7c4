"""`x[mask]` with a lazy mask, whose true elements are located only when something needs their positions.

Until then a `Masked` is all of `x` beside the mask. Elementwise work is done on all of it, and a
reduction takes the mask as its `where=`, so `x[x > 1].sum()` is one pass. Anything else gets a gather.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import is_inexact
from ooc.blocks.formats.flat import FlatReader
from ooc.blocks.formats.zarr.reader import ZarrReader
from ooc.blocks.memory import IotaReader, MemoryReader
from ooc.eager.data_dependent import positions_of
from ooc.graph import Node, Source
from ooc.jobs.compute import compute, is_persisted, persist
from ooc.ops import elementwise
from ooc.ops.core import as_node
from ooc.ops.elementwise import ufunc
from ooc.ops.movement import indexing
from ooc.ops.reductions import functions as reductions
from ooc.ops.reductions.extremes import worst
from ooc.options import Options, resolve

# An array in memory under a mask is copied, and not the whole mask computed, up to this size.
_COPIED_BYTES = 2**20
# The positions of rows this long take little room beside them, and spare reading the other rows.
_LONG_ROW_BYTES = 256
# Where positions are known and fewer than one in this many, gathering beats another pass over all.
_SPARSE = 64


class Mask:
    """A boolean array, and what has been computed of it, for all the selections that it makes."""

    def __init__(self, node: Node, given: Node, options: Options) -> None:
        """`node` is `given`, perhaps with its inputs copied or its values computed."""
        self.node, self._given, self._options = node, given, options
        self.known_count: int | None = None
        self.known_positions: Node | None = None

    @property
    def options(self) -> Options:
        """Those in force when it was applied, but not their cluster, which may have been closed since."""
        return replace(self._options, executor=resolve({}).executor)

    def count(self) -> int:
        if self.known_count is None:
            self.known_count = int(compute([reductions.count_nonzero(self.node)], self.options)[0])
        return self.known_count

    def positions(self) -> Node:
        if self.known_positions is None:
            self.known_positions = positions_of(self.node, self.options)
            self.known_count = self.known_positions.size
        return self.known_positions

    def is_same(self, other: Mask) -> bool:
        """Whether the two are known to have the same values."""
        return self.node == other.node or self.is_given_by(other._given)

    def is_given_by(self, node: Node) -> bool:
        # An array in memory may have been written to since this mask was computed from it.
        files = ZarrReader | FlatReader
        return node == self.node or (
            node == self._given and all(isinstance(x.reader, files) for x in _variable_sources(node))
        )


@dataclass(frozen=True, eq=False)
class Masked:
    """`values[mask]`, for a mask over the leading axes."""

    values: Node
    mask: Mask

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def row(self) -> Shape:
        """The shape of what one element of the mask selects."""
        return self.values.shape[self.mask.node.ndim :]

    @property
    def ndim(self) -> int:
        return 1 + len(self.row)

    @property
    def shape(self) -> Shape:
        return (self.mask.count(), *self.row)

    @functools.cached_property
    def node(self) -> Node:
        rows = graph.reshape(self.values, (self.mask.node.size, *self.row))
        return graph.gather(rows, self.mask.positions(), 0)

    @property
    def chosen(self) -> Node:
        """The mask, in the shape of the values."""
        return graph.view(self.mask.node, range(self.mask.node.ndim), self.values.shape)

    def __reduce__(self) -> tuple:
        # As its gather: the other process might not be able to run the job with these options.
        return self.node.__reduce__()


def located(value: Any) -> Any:
    """`value` with nodes in place of selections, also inside lists and tuples."""
    if isinstance(value, Masked):
        return value.node
    return type(value)(map(located, value)) if type(value) in (list, tuple) else value


def have_one_shape(first: Any, second: Any) -> bool:
    """Whether both are selections, and are known to have the same shape without counting."""
    both = isinstance(first, Masked) and isinstance(second, Masked)
    return both and first.row == second.row and first.mask.is_same(second.mask)


def _variable_sources(x: Node) -> set[Source]:
    """The sources under `x` whose values or files belong to someone who may change them."""
    sources = (node for node in graph.walk([x]) if isinstance(node, Source))
    return {
        node
        for node in sources
        if not (isinstance(node.reader, IotaReader) or is_persisted(node))
        and (node.ndim or not isinstance(node.reader, MemoryReader))
    }


def select(x: Node, given: Node) -> Masked:
    """`x[given]`, for a mask with the shape of some leading axes of `x`.

    A selection depends on the inputs of `x` for as long as it lives, but not on those that only the mask
    has: their owner may reuse or remove them. So such a mask is computed now.
    """
    options, others = resolve({}), _variable_sources(given) - _variable_sources(x)
    if all(isinstance(other.reader, MemoryReader) and other.nbytes <= _COPIED_BYTES for other in others):
        copies: dict[Node, Node] = {
            other: graph.constant(other.reader.array.copy())
            for other in others
            if isinstance(other.reader, MemoryReader)
        }
        mask = Mask(graph.substitute([given], copies)[0], given, options)
        reads_x = bool(_variable_sources(given) - others)
    else:
        mask, reads_x = Mask(persist([given], options)[0], given, options), False
    if not reads_x and x.nbytes >= _LONG_ROW_BYTES * given.size:
        mask.positions()
    return Masked(x, mask)


def subscripted(x: Masked, key: Any) -> Masked | None:
    """`x[key]`, if that needs no positions: for a mask from the same selection, or a key within rows."""
    if isinstance(key, Masked) and key.dtype == bool and x.mask.is_same(key.mask):
        if key.values.shape == x.values.shape[: key.values.ndim] and key.values.size:
            return select(x.values, ufunc(np.logical_and, key.chosen, key.values))
        return None
    first, *others = key if isinstance(key, tuple) and key else (key,)
    if isinstance(first, slice) and is_basic([first]) and first == slice(None) and is_basic(others):
        return Masked(indexing.index(x.values, (*[first] * x.mask.node.ndim, *others)), x.mask)
    return None


def is_basic(items: Sequence[Any]) -> bool:
    """Whether the items of a subscript hold no array."""
    parts = (p for x in items for p in ((x.start, x.stop, x.step) if isinstance(x, slice) else (x,)))
    return all(p is None or p is ... or type(p) is int or isinstance(p, np.integer) for p in parts)


def assigned(x: Node, key: Any, value: Any) -> Node | None:
    """`x` after `x[key] = value`, if the value was selected by that same mask, as in `x[mask] += 1`."""
    if not (isinstance(value, Masked) and isinstance(key, Node) and value.values.shape == x.shape):
        return None
    if not value.mask.is_given_by(key):
        return None
    return elementwise.where(value.chosen, elementwise.astype(value.values, x.dtype), x)


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A function on nodes, of arguments that may be selections. Its result may be a selection too."""
    selections = [x for x in (*args, *kwargs.values()) if isinstance(x, Masked)]
    if selections and not any(map(_is_sparse, selections)):
        result = None
        if function in _ELEMENTWISE:
            result = _elementwise(function, selections, args, kwargs)
        elif function in _REDUCTIONS and len(selections) == 1 and args and args[0] is selections[0]:
            result = _reduced(function, selections[0], args[1:], kwargs)
        if result is not None:
            return result
    return function(*located(args), **{name: located(value) for name, value in kwargs.items()})


def _is_sparse(x: Masked) -> bool:
    positions, size = x.mask.known_positions, x.mask.node.size
    if positions is None:
        return False
    return positions.size * _SPARSE < size or (
        2 * positions.size < size <= x.values.nbytes // _LONG_ROW_BYTES
    )


_ELEMENTWISE = {
    *(elementwise.ufunc, elementwise.astype, elementwise.where, elementwise.clip, elementwise.round),
    *(elementwise.real, elementwise.imag, elementwise.angle, elementwise.sinc, elementwise.nan_to_num),
    *(elementwise.isposinf, elementwise.isneginf, elementwise.isclose),
}


def _elementwise(
    function: Callable[..., Any], selections: list[Masked], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    first = selections[0]

    def is_same_in_every_row(x: Any) -> bool:
        if isinstance(x, Masked):
            return x.ndim == first.ndim and first.mask.is_same(x.mask)
        if x is None or isinstance(x, int | float | complex | str | type | np.dtype | np.ufunc):
            return True
        shape = as_node(located(x)).shape
        return len(shape) < first.ndim or (len(shape) == first.ndim and shape[0] == 1)

    def whole(x: Any) -> Any:
        return x.values if isinstance(x, Masked) else located(x)

    if not all(map(is_same_in_every_row, (*args, *kwargs.values()))):
        return None
    result = function(*map(whole, args), **{name: whole(value) for name, value in kwargs.items()})
    parts = [Masked(part, first.mask) for part in (result if isinstance(result, tuple) else (result,))]
    return tuple(parts) if isinstance(result, tuple) else parts[0]


def _with_where(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    return function(x.values, axes, where=x.chosen, **given)


def _count_nonzero(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    return reductions.sum(elementwise.astype(x.values, bool), axes, where=x.chosen)


def _average(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    return reductions.mean(x.values, axes, where=x.chosen)


def _extreme(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    if "initial" in given:
        return _with_where(function, x, axes, given)
    skips_nan = function in (reductions.nanmax, reductions.nanmin) and is_inexact(x.dtype)
    largest = function in (reductions.max, reductions.nanmax)
    filled = _filled(x, np.nan if skips_nan else worst(x.dtype, largest))
    return _unless_empty(function(filled, axes), x, function.__name__)


def _range(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    high = reductions.max(_filled(x, worst(x.dtype, True)), axes)
    low = reductions.min(_filled(x, worst(x.dtype, False)), axes)
    return _unless_empty(ufunc(np.subtract, high, low), x, "ptp")


def _position(function: Callable[..., Node], x: Masked, axes: Shape, given: dict[str, Any]) -> Node:
    """Where the extreme is among all rows, and then how many selected ones come before it."""
    flat = _filled(x, worst(x.dtype, function is reductions.argmax))
    found = _unless_empty(function(flat, 0 if x.row else None), x, function.__name__)
    # If a fill won, then every value is as bad, the very first won, and nothing comes before it.
    shape, place = x.values.shape, graph.constant(0)
    for axis in range(x.mask.node.ndim):
        place = ufunc(np.add, ufunc(np.multiply, place, shape[axis]), graph.iota(shape, axis))
    return reductions.sum(ufunc(np.logical_and, x.chosen, ufunc(np.less, place, found)), axes)


def _filled(x: Masked, fill: Any) -> Node:
    return elementwise.where(x.chosen, x.values, graph.constant(fill, x.dtype))


def _unless_empty(result: Node, x: Masked, name: str) -> Node:
    """A reduction that has no identity. Refusing it takes a pass over the mask, which computes it too."""
    mask = x.mask
    if mask.known_count is None:
        result, count = persist([result, reductions.count_nonzero(mask.node)], mask.options)
        mask.known_count = int(compute([count], mask.options)[0])
    if not mask.known_count:
        raise ValueError(f"{name} of a zero-size array has no value: the mask selects nothing.")
    return result


_Rule = Callable[[Callable[..., Node], Masked, Shape, dict[str, Any]], Node]
_REDUCTIONS: dict[Callable[..., Any], _Rule] = {
    **dict.fromkeys((reductions.sum, reductions.nansum, reductions.prod, reductions.nanprod), _with_where),
    **dict.fromkeys((reductions.any, reductions.all, reductions.mean, reductions.nanmean), _with_where),
    **dict.fromkeys((reductions.var, reductions.nanvar, reductions.std, reductions.nanstd), _with_where),
    **dict.fromkeys((reductions.max, reductions.nanmax, reductions.min, reductions.nanmin), _extreme),
    reductions.argmax: _position,
    reductions.argmin: _position,
    reductions.ptp: _range,
    reductions.count_nonzero: _count_nonzero,
    reductions.average: _average,
}
# The other arguments are arrays that have to match the selection, or are refused.
_SETTINGS = {"axis", "keepdims", "dtype", "initial", "ddof", "correction"}


def _reduced(
    function: Callable[..., Node], x: Masked, args: Sequence[Any], kwargs: dict[str, Any]
) -> Node | Masked | None:
    # These two pass their arguments on.
    named: dict[Callable, Callable] = {reductions.nansum: reductions.sum, reductions.nanprod: reductions.prod}
    signature = inspect.signature(named.get(function, function))
    arguments = list(signature.bind(x, *args, **kwargs).arguments.items())[1:]
    given = {name: value for name, value in arguments if value is not signature.parameters[name].default}
    if not given.keys() <= _SETTINGS or not x.values.size:
        return None
    axis, keepdims, leading = given.pop("axis", None), given.pop("keepdims", False), x.mask.node.ndim
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    in_rows = tuple(leading + axis - 1 for axis in axes if axis)
    takes_one_axis = _REDUCTIONS[function] is _position
    if takes_one_axis and (
        isinstance(axis, tuple | list) or (x.row and 0 in axes and (in_rows or leading > 1))
    ):
        return None
    if 0 not in axes:
        within = in_rows[0] if takes_one_axis else in_rows
        return Masked(function(x.values, within, keepdims=keepdims, **given), x.mask)
    result = _REDUCTIONS[function](function, x, (*range(leading), *in_rows), given)
    kept = [1 if axis in axes else size for axis, size in enumerate((1, *x.row))]
    return graph.reshape(result, kept) if keepdims else result
