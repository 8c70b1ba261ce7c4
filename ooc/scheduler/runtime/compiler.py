"""Trace and compile the phases of a stage, and keep a bounded number of the results."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ooc import compat
from ooc.blocks.boxes import Shape
from ooc.kernel import Elementwise, Fold, Map, Scan, State, Tile, numpy_semantics
from ooc.scheduler.program import Binding, Call, Load, Phase, Program, Windows, extents, windows_at
from ooc.scheduler.runtime import platforms

# Compiled code stays resident, up to 1.5 MiB a kernel. The cache grows past its usual size only to
# hold every kernel of a recent job, so that repeating a job compiles nothing.
_USUAL_KERNELS, _MOST_KERNELS, _RECENT_JOBS = 32, 256, 8


class KernelCache:
    def __init__(self) -> None:
        self._kernels: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._used: collections.deque[set] = collections.deque([set()], _RECENT_JOBS)
        self._lock = threading.Lock()
        self._compilations = itertools.count(1)

    def start_job(self) -> None:
        with self._lock:
            self._used.append(set())

    def get(self, key: Any, compile_kernel: Callable[[], Any]) -> Any:
        with self._lock:
            kernel = self._kernels.get(key)
        if kernel is None:
            kernel = compile_kernel()
            if next(self._compilations) % _USUAL_KERNELS == 0:
                compat.forget_library_traces()
                platforms.return_freed_memory()
        with self._lock:
            self._kernels[key] = kernel
            self._kernels.move_to_end(key)
            if len(self._used[-1]) < _MOST_KERNELS:
                self._used[-1].add(id(kernel))
            capacity = min(max(_USUAL_KERNELS, 16 + max(map(len, self._used))), _MOST_KERNELS)
            while len(self._kernels) > capacity:
                self._kernels.popitem(last=False)
        return kernel


KERNELS = KernelCache()


class Variant(NamedTuple):
    """Everything besides the program that decides a phase's compiled code."""

    tile: Shape
    device: Any
    precision: str
    # The labels along which tiles may be padded and a fold has to know.
    padded: tuple[int, ...] = ()
    mirrored: bool = False


class _Traced(NamedTuple):
    results: tuple[jax.Array, ...]
    labels: tuple[int, ...]


@numpy_semantics()
def _compiled(function: Callable[..., Any], arguments: Sequence[Any], platform: str, **settings: Any) -> Any:
    compiled = jax.jit(function, **settings).lower(*arguments).compile(platforms.compiler_options(platform))
    compat.forget_lowerings()
    return compiled


def compiled_phase(program: Program, number: int, variant: Variant, arguments: Sequence[Any]) -> Any:
    """A function of own state, children's states, spares, tiles and real extents.

    It returns the children's states and the results, which take the place of the spares in memory.
    """
    phase = program.phases[number]
    children = tuple(program.phases[child] for child in phase.children)
    swap = program.mirror if variant.mirrored else None
    own, _, spares, *_ = arguments

    def run(own: State, states: State, _spares: tuple, tiles: Sequence[jax.Array], real: jax.Array) -> tuple:
        known = {label: real[i] for i, label in enumerate(variant.padded)}
        outputs = _trace(phase, children, variant, swap, own, states, tiles, known)
        # An argument returned as it is would alias a buffer that the next read overwrites.
        return jax.tree.map(lambda x: jnp.copy(x) if any(x is tile for tile in tiles) else x, outputs)

    def compile_phase() -> Any:
        donated = (0, 1, 2) if gives_up_state(phase, variant, own) else (1, 2)
        # For the products in users' own kernels.
        with jax.default_matmul_precision("default" if variant.precision == "fast" else "highest"):
            return _compiled(
                run, arguments, variant.device.platform, donate_argnums=donated, keep_unused=True
            )

    stateful = tuple(child.stateful for child in children)
    return KERNELS.get((phase, stateful, swap, variant, len(spares)), compile_phase)


def gives_up_state(phase: Phase, variant: Variant, own: State) -> bool:
    """Whether a result can take the place of the phase's state, which the opposite tile may still need."""
    leaves = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(own)]
    return not variant.mirrored and len(leaves) == 1 and leaves[0] in _result_types(phase, variant)


def _result_types(phase: Phase, variant: Variant) -> tuple[tuple[Shape, np.dtype], ...]:
    return tuple((extents(write.labels, variant.tile), write.dtype) for write in phase.writes)


def compiled_spares(phase: Phase, variant: Variant) -> Any:
    """A function that makes arrays like the results of `phase`."""
    types = _result_types(phase, variant)
    return _compiled_constant(types, lambda: tuple(jnp.zeros(*each) for each in types), variant)


def _compiled_constant(key: Any, make: Callable[[], Any], variant: Variant) -> Any:
    sharding = jax.sharding.make_single_device_sharding(variant.device)
    platform = variant.device.platform
    return KERNELS.get((key, variant.device), lambda: _compiled(make, (), platform, out_shardings=sharding))


def own_copy(values: np.ndarray, device: Any) -> jax.Array:
    """`values` in the device's own memory. `device_put` alone may share the buffer with NumPy on a CPU."""
    x = jax.device_put(values, device)
    if device.platform != "cpu":
        return x.block_until_ready()
    copy = KERNELS.get(
        ("copy", x.shape, x.dtype, device), lambda: _compiled(lambda x: jnp.copy(x), [x], "cpu")
    )
    return copy(x).block_until_ready()


def compiled_init(phase: Phase, variant: Variant) -> Any:
    """A function that makes the state of nothing, for one tile of `phase`."""
    tiles = [_tile(call, variant) for call in phase.stateful]

    def init() -> tuple:
        return tuple(
            _kernel_with_state(call).init(tile) for call, tile in zip(phase.stateful, tiles, strict=True)
        )

    key = tuple((call.identity, repr(tile)) for call, tile in zip(phase.stateful, tiles, strict=True))
    return _compiled_constant(key, init, variant)


def combined(phase: Phase, variant: Variant, first: State, second: State) -> State:
    """The state of `phase` over two parts of its folded axes."""

    def combine(first: State, second: State) -> tuple:
        folds = [call.kernel for call in phase.stateful if isinstance(call.kernel, Fold)]
        return tuple(fold.combine(a, b) for fold, a, b in zip(folds, first, second, strict=True))

    key = "combine", phase.stateful, variant
    return KERNELS.get(key, lambda: _compiled(combine, (first, second), variant.device.platform))(
        first, second
    )


def _kernel_with_state(call: Call) -> Fold | Scan:
    assert isinstance(call.kernel, Fold | Scan)
    return call.kernel


def _tile(call: Call, variant: Variant, real: Mapping[int, Any] | None = None) -> Tile:
    return call.tile(variant.tile, variant.device.platform, variant.precision, real)


def _trace(
    phase: Phase,
    children: Sequence[Phase],
    variant: Variant,
    swap: tuple[int, int] | None,
    own: State,
    states: Sequence[State],
    tiles: Sequence[jax.Array],
    real: Mapping[int, Any],
) -> tuple[tuple, tuple]:
    sizes = variant.tile
    values = [
        _traced(_unpacked(load, x, sizes), load.labels) for load, x in zip(phase.loads, tiles, strict=True)
    ]

    def arranged(ref: tuple[int, int], wanted: Binding, windows: Windows = ()) -> jax.Array:
        value = values[ref[0]]
        order = sorted(range(len(value.labels)), key=lambda axis: wanted.index(value.labels[axis]))
        x = lax.transpose(value.results[ref[1]], order)
        return lax.broadcast_in_dim(
            x, extents(wanted, sizes, windows), [wanted.index(value.labels[axis]) for axis in order]
        )

    def folded_in(call: Call, state: State, padded: Mapping[int, Any]) -> State:
        assert isinstance(call.kernel, Fold)
        kernel = call.kernel
        if kernel.any_order:
            call = _in_order_of(call, [values[ref[0]].labels for ref in call.args])
        return kernel.step(_tile(call, variant, padded), state, *operands(call))

    def operands(call: Call) -> list[jax.Array]:
        return [
            arranged(ref, tuple(call.binding[i] for i in own), windows_at(call.windows, own))
            for ref, own in zip(call.args, call.labels, strict=True)
        ]

    def record(call: Call, results: Any, labels: Binding) -> None:
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        expected = [(extents(labels, sizes, _windows_on(call, labels)), dtype) for dtype in call.dtypes]
        if (found := [(x.shape, x.dtype) for x in results]) != expected:
            raise TypeError(
                f"The kernel of {call.kernel.name} made {found} for a tile, instead of {expected}."
            )
        values.append(_traced(results, labels))

    for call, state in zip(phase.stateful, own, strict=True):
        assert isinstance(call.kernel, Fold)
        labels = call.binding[: call.ndim]
        if swap:
            labels = tuple({swap[0]: swap[1], swap[1]: swap[0]}.get(label, label) for label in labels)  # type: ignore[arg-type]
        record(call, call.kernel.finish(_tile(call, variant), state), labels)

    updated = list(states)
    carries = (i for i, child in enumerate(children) if child.is_carry)
    for call in phase.calls:
        kernel, labels = call.kernel, call.binding[: call.ndim]
        if isinstance(kernel, Elementwise):
            # In the order of the operand with most axes, so that only a whole result is ever transposed.
            spans = sorted((values[ref[0]].labels for ref in call.args), key=len, reverse=True)
            labels = tuple(dict.fromkeys(label for span in spans for label in span))
            results = kernel(*(arranged(ref, labels, _windows_on(call, labels)) for ref in call.args))
        elif isinstance(kernel, Map):
            results = kernel(_tile(call, variant, real if kernel.minds_padding else None), *operands(call))
        elif isinstance(kernel, Fold):
            tile = _tile(call, variant)
            results = kernel.finish(tile, folded_in(call, kernel.init(tile), {}))
        else:
            assert isinstance(kernel, Scan)
            i = next(carries)
            carry, results = kernel.step(_tile(call, variant), updated[i][0], *operands(call))
            updated[i] = (carry,)
        record(call, results, labels)

    for i, child in enumerate(children):
        if not child.is_carry:
            updated[i] = tuple(
                folded_in(call, state, real) for call, state in zip(child.stateful, updated[i], strict=True)
            )
    return tuple(updated), tuple(arranged(write.value, write.labels) for write in phase.writes)


def _windows_on(call: Call, labels: Binding) -> Windows:
    """The windows through which the result of `call` sees some of its labels."""
    return windows_at(call.windows, (None if x is None else call.binding.index(x) for x in labels))


def _in_order_of(call: Call, orders: Sequence[tuple[int, ...]]) -> Call:
    """`call` with each operand's axes as they stand in its value, after those that the value lacks."""

    def reordered(own: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
        places: dict[int | None, int] = {label: place for place, label in enumerate(order)}
        return tuple(sorted(own, key=lambda label: places.get(call.binding[label], -1)))

    return replace(call, labels=tuple(map(reordered, call.labels, orders)))


def _traced(results: jax.Array | tuple[jax.Array, ...], labels: Binding) -> _Traced:
    units = [axis for axis, label in enumerate(labels) if label is None]
    arrays = results if isinstance(results, tuple) else (results,)
    return _Traced(tuple(lax.squeeze(x, units) for x in arrays), tuple(x for x in labels if x is not None))


def _unpacked(load: Load, raw: jax.Array, sizes: Shape) -> jax.Array:
    if not load.packed:
        return raw
    codes = np.arange(256)[:, None] >> np.arange(0, 8, 8 // load.per_byte)
    table = np.array(load.packed, load.dtype)[codes % len(load.packed)]
    values = jnp.asarray(table).at[raw].get(mode="promise_in_bounds")
    return values.reshape(*raw.shape[:-1], -1)[..., : extents(load.labels, sizes)[-1]]
