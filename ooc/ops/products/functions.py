"""NumPy's products, reduced to contractions of two operands in a cheap order."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import opt_einsum
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ooc import graph
from ooc.blocks.dtypes import checked_dtype, is_inexact
from ooc.graph import Apply, Node
from ooc.ops.core import Operand, as_node, cast
from ooc.ops.elementwise import ufunc
from ooc.ops.movement import rearranging
from ooc.ops.products.contract import Contract, contract
from ooc.ops.reductions import functions as reductions
from ooc.ops.reductions.functions import Type, refuse_out
from ooc.ops.ufuncs import Ufunc

Labels = Sequence[Hashable]
# Regrouping changes rounding and may lose a product that is shared, so it has to save this factor.
_CLEARLY_CHEAPER = 2
# Regrouping recurses, and this keeps it far from Python's limit.
_DEEPEST_REGROUPING = 100
# About how many multiplications take as long as reading one element.
_READING = 128


class _Factor(NamedTuple):
    """An operand with a label for each axis."""

    node: Node
    labels: tuple[Hashable, ...]

    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.node.shape, strict=True))

    def arranged(self, labels: Labels) -> Node:
        """The node with the axes `labels`. Those it gains or loses have length 1."""
        places = [labels.index(label) if label in labels else None for label in self.labels]
        return graph.view(self.node, places, [self.sizes().get(label, 1) for label in labels])


def _squeezed(node: Node, labels: Iterable[Hashable]) -> _Factor:
    """A term without axes of length 1, which is also how those come to broadcast."""
    long = [(label, size) for label, size in zip(labels, node.shape, strict=True) if size != 1]
    return _Factor(graph.reshape(node, [size for _, size in long]), tuple(label for label, _ in long))


def _kept(a: _Factor, b: _Factor, needed: Iterable[Hashable]) -> tuple[Hashable, ...]:
    present = {*a.labels, *b.labels}
    return tuple(label for label in dict.fromkeys(needed) if label in present)


def _pair(a: _Factor, b: _Factor, needed: Labels, dtype: np.dtype) -> _Factor:
    labels = _kept(a, b, needed)
    if set(labels) == {*a.labels, *b.labels}:
        return _Factor(ufunc(np.multiply, *(cast(term.arranged(labels), dtype) for term in (a, b))), labels)
    return _Factor(contract([a.node, b.node], [a.labels, b.labels], labels, dtype), labels)


def _factors(term: _Factor, dtype: np.dtype) -> tuple[_Factor, _Factor] | None:
    """The two terms of which `term` is the product, if it is one."""
    node, places = graph.unview(term.node)
    if not (isinstance(node, Apply) and isinstance(node.kernel, Contract)):
        return None
    if node.dtype != dtype or node.size != term.node.size or len(node.operands) != 2:
        return None
    names: list[Hashable] = [object() if place is None else term.labels[place] for place in places]
    names += [object() for _ in node.sizes[node.ndim :]]
    first, second = (
        _squeezed(x, [names[label] for label in labels])
        for x, labels in zip(node.operands, node.labels, strict=True)
    )
    return first, second


def _cheaper_grouping(
    a: _Factor, b: _Factor, needed: Labels, dtype: np.dtype, opened: set[Node]
) -> tuple[_Factor, _Factor, _Factor] | None:
    """Terms p, q and r such that p (q r) is `a` times `b` and clearly cheaper, if there are any."""
    for product, other in ((a, b), (b, a)):
        if product.node in opened or not (factors := _factors(product, dtype)):
            continue
        sizes = factors[0].sizes() | factors[1].sizes() | other.sizes()

        def work(*labels: Hashable, sizes: dict[Hashable, int] = sizes) -> int:
            return math.prod(sizes[label] for label in set(labels))

        now = work(*factors[0].labels, *factors[1].labels) + work(*a.labels, *b.labels)
        first, second = (graph.unview(factor.node)[0] for factor in factors)
        if first == second and product.node.size < first.size and now < _READING * first.size:
            # A small `x.T @ x` takes one pass over x, and `x.T @ (x @ v)` takes two.
            continue
        cost, outer, inner = min(
            (
                (
                    work(*q.labels, *other.labels) + work(*p.labels, *_kept(q, other, [*p.labels, *needed])),
                    p,
                    q,
                )
                for p, q in (factors, factors[::-1])
            ),
            key=lambda choice: choice[0],
        )
        if cost * _CLEARLY_CHEAPER <= now:
            # Opening each product once keeps the time linear, even for repeated squaring.
            opened.add(product.node)
            return outer, inner, other
    return None


def _regrouped(
    a: _Factor, b: _Factor, needed: Labels, dtype: np.dtype, opened: set[Node], depth: int = 0
) -> _Factor:
    while depth < _DEEPEST_REGROUPING and (grouping := _cheaper_grouping(a, b, needed, dtype, opened)):
        a, inner, other = grouping
        b = _regrouped(inner, other, [*a.labels, *needed], dtype, opened, depth + 1)
    return _pair(a, b, needed, dtype)


def _summed(term: _Factor, needed: set[Hashable], dtype: np.dtype) -> _Factor:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    return _Factor(reductions.sum(term.node, axes, dtype), tuple(x for x in term.labels if x in needed))


def _diagonals(term: _Factor) -> _Factor:
    node, labels = term.node, list(term.labels)
    for label in term.labels:
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            node = rearranging.diagonal(node, 0, first, second)
            labels = [x for axis, x in enumerate(labels) if axis not in (first, second)] + [label]
    return _Factor(node, tuple(labels))


def _order(terms: Sequence[_Factor], result: Labels) -> Sequence[Sequence[int]]:
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    present = dict.fromkeys(label for term in terms for label in term.labels)
    symbols = {label: opt_einsum.get_symbol(i) for i, label in enumerate(present)}
    inputs = [frozenset(symbols[label] for label in term.labels) for term in terms]
    output = frozenset(symbols[label] for label in result if label in symbols)
    sizes = {symbols[label]: max(size, 1) for term in terms for label, size in term.sizes().items()}
    return opt_einsum.paths.auto(inputs, output, sizes)


def _product(
    name: str, operands: Sequence[Node], labels: Sequence[Labels], result: Labels, dtype: Type
) -> Node:
    """`einsum` on parsed labels. Axes of length 1 broadcast."""
    if dtype is None:
        dtype = np.result_type(*(x.dtype for x in operands))
    dtype = checked_dtype(dtype, f"The result of {name}")
    terms = [_squeezed(x, axes) for x, axes in zip(operands, labels, strict=True)]
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.node.shape, strict=True):
            if sizes.setdefault(label, size) != size:
                raise ValueError(
                    f"{name}: operands of shapes {', '.join(str(x.shape) for x in operands)} could "
                    f"not be broadcast together: an axis of length {sizes[label]} meets one of {size}."
                )
    if 0 in sizes.values():
        return graph.broadcast(graph.constant(0, dtype), tuple(sizes.get(label, 1) for label in result))

    def wanted_by(others: Iterable[_Factor]) -> list[Hashable]:
        return [*result, *(label for term in others for label in term.labels)]

    terms = [_diagonals(term) for term in terms]
    terms = [_summed(t, set(wanted_by(terms[:i] + terms[i + 1 :])), dtype) for i, t in enumerate(terms)]
    for step in _order(terms, result):
        joined, *rest = (terms[i] for i in sorted(step))
        terms = [term for i, term in enumerate(terms) if i not in step]
        while rest:
            other = rest.pop(0)
            needed = wanted_by(terms + rest)
            if is_inexact(dtype) and dtype.itemsize >= 4:
                joined = _regrouped(joined, other, needed, dtype, set())
            else:
                joined = _pair(joined, other, needed, dtype)
        terms.append(joined)
    product = cast(terms[0].arranged(result), dtype)
    inner = graph.unview(product)[0]
    only_multiplied = len(operands) > 1 and isinstance(inner, Apply) and isinstance(inner.kernel, Ufunc)
    if only_multiplied and is_inexact(dtype) and name != "outer" and all(x.ndim for x in operands):
        # NumPy adds even a single term to 0, which turns -0 into 0.
        return ufunc(np.add, product, graph.constant(0, dtype))
    return product


def _require_equal(name: str, a: Node, a_axis: int, b: Node, b_axis: int) -> None:
    if a.shape[a_axis] != b.shape[b_axis]:
        raise ValueError(
            f"{name}: shapes {a.shape} and {b.shape} are not aligned: axis {a_axis % a.ndim} of the first "
            f"has length {a.shape[a_axis]}, and axis {b_axis % b.ndim} of the second {b.shape[b_axis]}."
        )


def _require_castable(name: str, operands: Iterable[Node], dtype: Type, casting: Any) -> None:
    for x in operands:
        if dtype is not None and not np.can_cast(x.dtype, dtype, casting):
            raise TypeError(
                f"{name} cannot cast an operand from {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}. "
                "Cast it with astype first."
            )


def _batch(ndim: int) -> range:
    """Labels for leading axes, which line up from the right."""
    return range(-ndim, 0)


def conjugated(x: Node) -> Node:
    return ufunc(np.conjugate, x) if x.dtype.kind == "c" else x


def matmul(x1: Operand, x2: Operand, /, out: None = None, *, dtype: Type = None) -> Node:
    """The matrix product, with batch axes broadcast. `dtype` is the type it is computed in."""
    refuse_out(out)
    a, b = as_node(x1), as_node(x2)
    if 0 in (a.ndim, b.ndim):
        raise ValueError(f"matmul: the operands have shapes {a.shape} and {b.shape}. Use * for a scalar.")
    _require_equal("matmul", a, -1, b, -min(b.ndim, 2))
    _require_castable("matmul", [a, b], dtype, "same_kind")
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    labels = [[*_batch(a.ndim - 2), *rows, "k"], [*_batch(b.ndim - 2), "k", *columns]]
    return _product("matmul", [a, b], labels, [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns], dtype)


def _tensordot(name: str, a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Node:
    b_labels = list(range(a.ndim, a.ndim + b.ndim))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        _require_equal(name, a, a_axis, b, b_axis)
        b_labels[b_axis] = a_axis
    result = [label for label in (*range(a.ndim), *b_labels) if label not in a_axes]
    return _product(name, [a, b], [range(a.ndim), b_labels], result, None)


def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Node:
    """The sum of products over the last `axes` axes of `a` and first of `b`, or over two lists of axes."""
    a, b = as_node(a), as_node(b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    if len(first) != len(second):
        raise ValueError(f"tensordot: axes names {len(first)} axes of a but {len(second)} of b.")
    return _tensordot("tensordot", a, b, first, second)


def dot(a: Operand, b: Operand, out: None = None) -> Node:
    """The sum of products over the last axis of `a` and the last but one, or only, axis of `b`."""
    refuse_out(out)
    a, b = as_node(a), as_node(b)
    axes = ([a.ndim - 1], [max(b.ndim - 2, 0)]) if a.ndim and b.ndim else ([], [])
    return _tensordot("dot", a, b, *axes)


def inner(a: Operand, b: Operand, /) -> Node:
    """The sum of products over the last axes."""
    a, b = as_node(a), as_node(b)
    axes = ([a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else ([], [])
    return _tensordot("inner", a, b, *axes)


def outer(a: Operand, b: Operand, out: None = None) -> Node:
    """Each element of `a` times each element of `b`, both flattened."""
    refuse_out(out)
    a, b = as_node(a), as_node(b)
    return _tensordot("outer", graph.reshape(a, [a.size]), graph.reshape(b, [b.size]), [], [])


def vdot(a: Operand, b: Operand, /) -> Node:
    """The sum of `conj(a) * b`, both flattened."""
    a, b = as_node(a), as_node(b)
    if a.size != b.size:
        raise ValueError(f"vdot: the operands have {a.size} and {b.size} elements.")
    return _tensordot("vdot", conjugated(a), graph.reshape(b, a.shape), range(a.ndim), range(a.ndim))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1, dtype: Type = None) -> Node:
    """The sum of `conj(x1) * x2` along `axis`, with the other axes broadcast."""
    a, b = as_node(x1), as_node(x2)
    axes = [normalize_axis_index(axis, x.ndim) for x in (a, b)]
    _require_equal("vecdot", a, axes[0], b, axes[1])
    _require_castable("vecdot", [a, b], dtype, "same_kind")
    labels = [
        [*_batch(x.ndim - 1)[:at], "k", *_batch(x.ndim - 1)[at:]] for x, at in zip((a, b), axes, strict=True)
    ]
    return _product("vecdot", [conjugated(a), b], labels, _batch(max(a.ndim, b.ndim) - 1), dtype)


def _subscripts(arguments: Sequence[Any]) -> tuple[str, Sequence[Operand]]:
    """The subscripts and the operands of either form of `einsum`."""
    if not arguments:
        raise ValueError("einsum needs subscripts and at least one operand.")
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def letters(labels: Iterable[Any]) -> str:
        if any(x is not ... and not 0 <= x < 52 for x in labels):
            raise ValueError("subscript is not within the valid range [0, 52)")
        return "".join(
            "..." if x is ... else chr(x + ord("A") if x < 26 else x - 26 + ord("a")) for x in labels
        )

    output = f"->{letters(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(letters, arguments[1::2])) + output, arguments[:-1:2]


def _spelled_out(subscripts: str, ndim: int) -> list[Hashable]:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *_batch(ndim - len(before + after) if ellipsis else 0), *after]


def einsum(
    *arguments: Any,
    out: None = None,
    dtype: Type = None,
    order: str = "K",
    casting: str = "safe",
    optimize: Any = True,
) -> Node:
    """Einstein summation. Whatever `optimize` says, opt_einsum orders the contractions."""
    refuse_out(out)
    subscripts, given = _subscripts(arguments)
    operands = [as_node(x) for x in given]
    # On one element, NumPy finds whatever is wrong with the subscripts.
    ndim = np.einsum(subscripts, *(np.ones((1,) * x.ndim) for x in operands)).ndim
    _require_castable("einsum", operands, dtype, casting)
    inputs, arrow, output = subscripts.partition("->")
    if not arrow:
        output = "..." + "".join(x for x in sorted(re.findall("[A-Za-z]", inputs)) if inputs.count(x) == 1)
    labels = [_spelled_out(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    for x, axes in zip(operands, labels, strict=True):
        if len(set(zip(axes, x.shape, strict=True))) != len(set(axes)):
            raise ValueError(f"einsum: a repeated subscript names axes of unequal length in shape {x.shape}.")
    return _product("einsum", operands, labels, _spelled_out(output, ndim), dtype)
