"""The immutable nodes of an expression, and the functions that build them.

Build nodes with the functions, not the classes. The functions keep a `View` outermost, so that
transposing and broadcasting happen on the device and the other moves happen while reading. They
expect arguments that `ops/` has already checked.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.memory import IotaReader, MemoryReader
from ooc.blocks.reader import Reader
from ooc.kernel import Fold, Kernel, Labels, Window


def digest_of(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _digest_over(form: str, operands: Sequence[Node]) -> bytes:
    return hashlib.blake2b(b"".join([form.encode(), *[x.digest for x in operands]]), digest_size=16).digest()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array value. Nodes are equal when their digests are."""

    operands: tuple[Node, ...]
    shape: Shape
    dtype: np.dtype
    # The `repr` of its description. That takes most of the time of making a node, so copies share it.
    form: str = field(init=False)
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["form"] = repr(self.description())
        vars(self).update(self._digests())

    def _digests(self) -> dict[str, bytes]:
        return {"digest": _digest_over(self.form, self.operands)}

    def parameters(self) -> tuple:
        """The constructor's arguments after `operands`."""
        return tuple(getattr(self, f.name) for f in fields(self)[1:] if f.init)

    def description(self) -> tuple:
        """Everything but the operands, as values with a faithful `repr`."""
        return type(self).__name__, self.shape, self.dtype.char, *self.parameters()[2:]

    def with_operands(self, operands: Sequence[Node]) -> Node:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), operands=tuple(operands))
        vars(copy).update(copy._digests())
        return copy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple:
        # Flat, because pickle recurses and overflows the stack on deep expressions.
        position = {node: i for i, node in enumerate(walk([self]))}
        rows = [(type(node), [position[x] for x in node.operands], node.parameters()) for node in position]
        return _unflatten, (rows,)


def _unflatten(rows: list[tuple[type[Node], list[int], tuple]]) -> Node:
    nodes: list[Node] = []
    for kind, operands, parameters in rows:
        nodes.append(kind(tuple(nodes[i] for i in operands), *parameters))
    return nodes[-1]


@dataclass(frozen=True, eq=False, repr=False)
class Source(Node):
    reader: Reader

    def description(self) -> tuple:
        return "Source", self.shape, self.dtype.char, self.reader.token


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """Transposes, broadcasts, and adds or drops axes of length 1."""

    # Where each of the operand's axes goes; None exactly for those of length 1.
    axes: tuple[int | None, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Node):
    ranges: tuple[range, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Extend(Node):
    """Consecutive positions along one axis, some of them beyond its ends: a roll or a pad.

    Planning moves it down like a slice, and then turns it into a `Concat`.
    """

    axis: int
    positions: range
    # Whether the axis repeats beyond its ends. If not, the values there do not matter.
    wraps: bool


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`take` along one axis. The second operand is a vector of positions; reading checks their bounds."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    """Regroups `consumed` adjacent axes, from `axis` on, into `produced` others."""

    axis: int
    consumed: int
    produced: int


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Operands of another dtype are cast as they are read."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    """One result of a kernel over labelled axes. The result's labels are 0, 1, ..., in order."""

    kernel: Kernel
    labels: tuple[Labels, ...]
    # The length of each label.
    sizes: Shape
    # Labels that the kernel needs in one piece.
    whole: Labels
    scanned: int | None
    # The types of all the kernel's results, which have one shape, and which of them this node is.
    dtypes: tuple[np.dtype, ...]
    index: int
    # Labels that only operands have and that follow another label: each with that one, and how.
    windows: tuple[tuple[int, int, Window], ...] = ()
    # The digest that the results of one call share.
    call: bytes = field(init=False)

    def _digests(self) -> dict[str, bytes]:
        # The description ends with the index.
        call = _digest_over(self.form.rpartition(",")[0], self.operands)
        return {"call": call, "digest": hashlib.blake2b(call + b"%d" % self.index, digest_size=16).digest()}

    def description(self) -> tuple:
        types = [dtype.char for dtype in self.dtypes]
        roles = self.whole, self.scanned, *self.windows
        return self.kernel, self.ndim, self.labels, self.sizes, *roles, types, self.index

    @property
    def folded(self) -> list[int]:
        """The labels that a fold takes a tile at a time."""
        others = {*self.whole, *(label for label, _, _ in self.windows)}
        return [x for x in range(self.ndim, len(self.sizes)) if x not in others and self.sizes[x] != 1]


def source(reader: Reader) -> Node:
    node = as_stored(reader)
    return transpose(node, range(node.ndim)[::-1]) if reader.transposed else node


def as_stored(reader: Reader) -> Source:
    """With the axes in the reader's own order."""
    return Source((), reader.shape, reader.dtype, reader)


def constant(value: Any, dtype: Any = None) -> Node:
    """A scalar or NumPy array. Kernels get it as an argument, so its value never causes a compilation."""
    return source(MemoryReader(np.asarray(value, dtype)))


def iota(shape: Shape, axis: int = 0) -> Node:
    """Each element's int64 position along `axis`."""
    return view(source(IotaReader(shape[axis])), [axis], shape)


def empty(shape: Shape, dtype: np.dtype) -> Node:
    """An array with no elements."""
    return view(constant(0, dtype), [], shape)


def view(x: Node, axes: Iterable[int | None], shape: Sequence[int]) -> Node:
    """`x` with its axis `i` at `axes[i]`, repeated along the other axes of `shape`."""
    shape = tuple(map(int, shape))
    places = tuple(None if size == 1 else axis for axis, size in zip(axes, x.shape, strict=True))
    if isinstance(x, View):
        places = tuple(None if axis is None else places[axis] for axis in x.axes)
        x = x.operands[0]
    if 0 in shape and x.ndim:
        return empty(shape, x.dtype)
    if shape == x.shape and all(place in (None, axis) for axis, place in enumerate(places)):
        return x
    return View((x,), shape, x.dtype, places)


def unview(x: Node) -> tuple[Node, tuple[int | None, ...]]:
    """The arguments of `view` that give `x`, with an operand that is not a `View`."""
    if isinstance(x, View):
        return x.operands[0], x.axes
    return x, tuple(None if size == 1 else axis for axis, size in enumerate(x.shape))


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = list(order)
    return view(x, [order.index(axis) for axis in range(x.ndim)], [x.shape[axis] for axis in order])


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else view(x, range(len(shape) - x.ndim, len(shape)), shape)


def sliced(x: Node, ranges: Sequence[range]) -> Node:
    """The elements at `ranges`, one for each axis and within its bounds. No axis is dropped."""
    ranges = tuple(range(r[0], r[0] + 1) if len(r) == 1 else r for r in ranges)
    shape = tuple(map(len, ranges))
    if 0 in shape:
        return empty(shape, x.dtype)
    if isinstance(x, View):
        inner = sliced(x.operands[0], [range(1) if axis is None else ranges[axis] for axis in x.axes])
        return view(inner, x.axes, shape)
    if isinstance(x, Slice):
        return sliced(x.operands[0], [subrange(a, b) for a, b in zip(x.ranges, ranges, strict=True)])
    if all(r == range(size) for r, size in zip(ranges, x.shape, strict=True)):
        return x
    return Slice((x,), shape, x.dtype, tuple(subrange(r, range(len(r))) for r in ranges))


def subrange(outer: range, inner: range) -> range:
    """`outer` at the positions `inner`."""
    start, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return range(start, start + len(inner) * step, step)


def extended(x: Node, axis: int, positions: range, wraps: bool) -> Node:
    """`x` at `positions`, which have step 1 and may lie beyond the ends of `axis`. See `Extend`."""
    size, shape = x.shape[axis], _resized(x, axis, len(positions))
    if wraps and not _is_within(positions, size):
        # As near to the array as can be, so that a roll by -1 and one by 1 are seen to be neighbours.
        start = positions.start % size
        start -= size * (start + len(positions) > size and 2 * start + len(positions) > 2 * size)
        positions = range(start, start + len(positions))
    if _is_within(positions, size):
        return sliced(x, [positions if i == axis else range(n) for i, n in enumerate(x.shape)])
    inner, axes = unview(x)
    if axis not in axes:
        return view(inner, axes, shape)
    if isinstance(x, View):
        return view(extended(inner, axes.index(axis), positions, wraps), axes, shape)
    return Extend((x,), shape, x.dtype, axis, positions, wraps)


def _is_within(positions: range, size: int) -> bool:
    return positions.start >= 0 and positions.stop <= size


def gather(x: Node, positions: Node, axis: int) -> Node:
    """`take` with a vector of integer positions, lazy or not. Negative ones count from the end."""
    shape = (*x.shape[:axis], positions.size, *x.shape[axis + 1 :])
    if 0 in shape:
        return empty(shape, x.dtype)
    if not isinstance(x, View):
        return Gather((x, positions), shape, x.dtype, axis)
    if axis in x.axes:
        return view(gather(x.operands[0], positions, x.axes.index(axis)), x.axes, shape)
    # Along a repeated axis the positions change no value, but they still have to be in bounds.
    inner, places = _own_axes(x, [axis])
    return view(Gather((inner, positions), _resized(inner, 0, positions.size), x.dtype, 0), places, shape)


def _resized(x: Node, axis: int, size: int) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _own_axes(x: View, first: Sequence[int]) -> tuple[Node, list[int]]:
    """`x` with the axes `first` in front and no other repeated axis, and where each axis stood in `x`."""
    places = [*first, *(axis for axis in x.axes if axis is not None and axis not in first)]
    axes = [None if axis is None else places.index(axis) for axis in x.axes]
    return view(x.operands[0], axes, [x.shape[axis] for axis in places]), places


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """The same elements, in C order, in a shape of the same size."""
    shape = tuple(map(int, shape))
    if 0 in shape:
        return empty(shape, x.dtype)
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    old, new = [size for size in x.shape if size != 1], [shape[axis] for axis in long_axes]
    if old != new:
        x = view(x, (np.cumsum([size != 1 for size in x.shape]) - 1).tolist(), old)
    else:
        remaining = iter(long_axes)
        return view(x, [None if size == 1 else next(remaining) for size in x.shape], shape)
    axis = 0
    while axis < len(new):
        consumed = produced = 1
        while (have := math.prod(x.shape[axis : axis + consumed])) != (
            want := math.prod(new[axis : axis + produced])
        ):
            consumed, produced = consumed + (have < want), produced + (have > want)
        x = regroup(x, axis, consumed, new[axis : axis + produced])
        axis += produced
    return view(x, long_axes, shape)


def regroup(x: Node, axis: int, consumed: int, sizes: Sequence[int]) -> Node:
    """`x` with `consumed` axes, from `axis` on, reshaped to `sizes`. None of them has length 1."""
    stop, produced = axis + consumed, len(sizes)
    shape = (*x.shape[:axis], *sizes, *x.shape[stop:])
    if shape == x.shape:
        return x
    if isinstance(x, Reshape) and (x.axis, x.produced) == (axis, consumed):
        return regroup(x.operands[0], axis, x.consumed, sizes)
    if not isinstance(x, View):
        return Reshape((x,), shape, x.dtype, axis, consumed, produced)

    def moved(places: Iterable[int | None]) -> list[int | None]:
        return [p if p is None or p < axis else p + produced - consumed for p in places]

    group, regrouped = tuple(range(axis, stop)), range(axis, axis + produced)
    if not set(group) & set(x.axes):
        return view(x.operands[0], moved(x.axes), shape)
    if axis in x.axes and x.axes[(at := x.axes.index(axis)) : at + consumed] == group:
        inner = regroup(x.operands[0], at, consumed, sizes)
        return view(inner, [*moved(x.axes[:at]), *regrouped, *moved(x.axes[at + consumed :])], shape)
    inner, places = _own_axes(x, group)
    inner = Reshape((inner,), (*sizes, *inner.shape[consumed:]), x.dtype, 0, consumed, produced)
    return view(inner, [*regrouped, *moved(places[consumed:])], shape)


# The nodes that only move the elements of their first operand.
MOVES = (View, Slice, Extend, Gather, Reshape)


def moved(move: Node, x: Node) -> Node:
    """What one of the `MOVES` makes of `x`, which has the shape of its first operand."""
    if isinstance(move, View):
        return view(x, move.axes, move.shape)
    if isinstance(move, Slice):
        return sliced(x, move.ranges)
    if isinstance(move, Extend):
        return extended(x, move.axis, move.positions, move.wraps)
    if isinstance(move, Gather):
        return gather(x, move.operands[1], move.axis)
    assert isinstance(move, Reshape)
    return regroup(x, move.axis, move.consumed, move.shape[move.axis : move.axis + move.produced])


def unmove(x: Node) -> tuple[Node, list[Node]]:
    """The node under all the `MOVES` at the top of `x`, and those moves, innermost first."""
    moves: list[Node] = []
    while isinstance(x, MOVES):
        moves.append(x)
        x = x.operands[0]
    return x, moves[::-1]


def concat(parts: Sequence[Node], axis: int, dtype: np.dtype) -> Node:
    """Parts that agree on every other axis, joined. NumPy casts them to `dtype` as they are read."""
    shape = _resized(parts[0], axis, sum(part.shape[axis] for part in parts))
    if 0 in shape:
        return empty(shape, dtype)
    parts = [part for part in parts if part.size]
    if len(parts) == 1 and parts[0].dtype == dtype:
        return parts[0]
    first = parts[0]
    if isinstance(first, View) and axis in first.axes and all(unview(p)[1] == first.axes for p in parts):
        return view(concat([unview(p)[0] for p in parts], first.axes.index(axis), dtype), first.axes, shape)
    return Concat(tuple(parts), shape, dtype, axis)


def apply_many(
    kernel: Kernel,
    operands: Sequence[Node],
    labels: Sequence[Iterable[Hashable]],
    result: Iterable[Hashable],
    dtypes: Sequence[Any],
    *,
    whole: Iterable[Hashable] = (),
    scanned: Hashable | None = None,
    sizes: Mapping[Any, int] | None = None,
    windows: Mapping[Any, tuple[Hashable, Window]] | None = None,
) -> tuple[Node, ...]:
    """The results of `kernel`, with axes labelled as in einsum: `["ik", "kj"]` and `"ij"` for a product.

    A label stands once in an operand and has one length everywhere. `sizes` gives the length of
    labels that only the result has, which are whole. Those that only operands have are folded by a
    `Fold`, and whole otherwise, unless `windows` makes them follow another label. With
    `{"p": ("o", Window(step=2, span=3))}`, a tile of 4 along o comes with 9 along p. There are as many
    positions along o as windows fit along p.
    """
    per_operand, result = [tuple(axes) for axes in labels], tuple(result)
    lengths = dict(sizes or {})
    for operand, axes in zip(operands, per_operand, strict=True):
        for label, length in zip(axes, operand.shape, strict=True):
            if lengths.setdefault(label, length) != length or axes.count(label) > 1:
                raise ValueError(f"The operands of {kernel.name} do not agree on the axis {label!r}.")
    windows = dict(windows or {})
    for label, (followed, window) in windows.items():
        count = max((lengths[label] - window.span) // window.step + 1, 0)
        beside = any(label in axes and followed in axes for axes in per_operand)
        if lengths.setdefault(followed, count) != count or beside or label in result:
            raise ValueError(f"The axis {label!r} of {kernel.name} cannot follow {followed!r} by {window}.")
        lengths[label] = window.length(count) if count else 0
    if windows:
        operands = [
            sliced(x, [range(lengths[label]) for label in axes])
            for x, axes in zip(operands, per_operand, strict=True)
        ]
    in_operands = dict.fromkeys(label for axes in per_operand for label in axes)
    in_operands |= dict.fromkeys(followed for followed, _ in windows.values())
    number = {label: i for i, label in enumerate(dict.fromkeys((*result, *in_operands)))}
    unsplit = {*whole, *(label for label in result if label not in in_operands)}
    if not isinstance(kernel, Fold):
        unsplit |= {label for label in in_operands if label not in result and label not in windows}
    for label, (followed, _) in list(windows.items()):
        if label in unsplit or followed in unsplit or lengths[followed] <= 1:
            unsplit |= {label, followed}
            del windows[label]
    shape, types = tuple(int(lengths[label]) for label in result), tuple(map(np.dtype, dtypes))
    if 0 in shape:
        return tuple(empty(shape, dtype) for dtype in types)
    call = (
        kernel,
        tuple(tuple(number[label] for label in axes) for axes in per_operand),
        tuple(int(lengths[label]) for label in number),
        tuple(sorted(number[label] for label in unsplit)),
        None if scanned is None else number[scanned],
        types,
    )
    following = tuple(sorted((number[a], number[b], window) for a, (b, window) in windows.items()))
    return tuple(Apply(tuple(operands), shape, dtype, *call, i, following) for i, dtype in enumerate(types))


def apply(
    kernel: Kernel,
    operands: Sequence[Node],
    labels: Sequence[Iterable[Hashable]],
    result: Iterable[Hashable],
    dtype: Any,
    **roles: Any,
) -> Node:
    """`apply_many` for a kernel with one result."""
    return apply_many(kernel, operands, labels, result, [dtype], **roles)[0]


def walk(
    roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]] = lambda n: n.operands
) -> list[Node]:
    """Each distinct node under `roots`, operands first."""
    # By digest, which hashes several times as fast as a node does.
    done: dict[bytes, Node] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node.digest] = node
        elif node.digest in done:
            continue
        elif below := operands(node):
            stack.append((node, True))
            stack += [(x, False) for x in reversed(below) if x.digest not in done]
        else:
            done[node.digest] = node
    return list(done.values())


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots`, with each node in `replacements` exchanged for its value there."""
    new: dict[Node, Node] = {}
    for node in walk(roots, lambda n: () if n in replacements else n.operands):
        if node in replacements:
            new[node] = replacements[node]
        else:
            operands = tuple(new[x] for x in node.operands)
            new[node] = node if operands == node.operands else node.with_operands(operands)
    return [new[root] for root in roots]


def readers(roots: Iterable[Node]) -> list[Reader]:
    return [node.reader for node in walk(roots) if isinstance(node, Source)]


def structure_digest(roots: Sequence[Node]) -> str:
    """A digest of the expression without its sources' values, which is the same in every process."""
    position = {node: i for i, node in enumerate(walk(roots))}
    digest = hashlib.sha256()
    for node in position:
        form = repr(node.description()[:-1]) if isinstance(node, Source) else node.form
        text = f"({form}, {[position[x] for x in node.operands]})"
        digest.update(hashlib.blake2b(text.encode(), digest_size=16).digest())
    digest.update(digest_of([position[root] for root in roots]))
    return digest.hexdigest()
