"""Save intermediate values from inside compiled code, one entry at a time."""

import functools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from ooc import compat
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import checked_dtype
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.transactions.targets import Target
from ooc.bridge.host import callbacks
from ooc.jobs.store import open_target, suffix_of
from ooc.namespace.tree_description import describe
from ooc.options import resolve

Value = TypeVar("Value")

# Entries are buffered only to make fewer and larger files, and more than this would gain nothing.
_BUFFER_BYTES = 2**26
# Each new name's buffer takes this part of what is left, so any number of them fit.
_SHARE = 64
# A larger entry is cut, so that a later job can read it under a small budget.
_LARGEST_CHUNK = 2**22
# An array's length until the real one is known.
_OPEN_ENDED = 2**40


class _Series:
    """The entries of one name. They go to disk a chunk at a time."""

    def __init__(self, target: Target, member: str, shape: Shape, dtype: np.dtype, room: int) -> None:
        self.shape, self.dtype = shape, dtype
        self._target, self._member, self._count = target, member, 0
        entry_bytes = math.prod(shape) * dtype.itemsize
        per_chunk = max(room // max(entry_bytes, 1), 1)
        sides = [max(side, 1) for side in shape]
        while math.prod(sides) * dtype.itemsize > _LARGEST_CHUNK:
            sides[sides.index(max(sides))] = (max(sides) + 1) // 2
        self._chunks = (per_chunk, *sides)
        # An entry that fills a chunk is written straight from JAX's memory.
        self.buffer = np.empty((per_chunk if per_chunk > 1 else 0, *shape), dtype)
        self._sink = target.sink(Encoding((_OPEN_ENDED, *shape), dtype, self._chunks), member)

    def append(self, entry: np.ndarray) -> None:
        if not len(self.buffer):
            self._sink.write(self._origin(self._count), entry[np.newaxis])
        else:
            slot = self._count % len(self.buffer)
            self.buffer[slot] = entry
            if slot == len(self.buffer) - 1:
                self._sink.write(self._origin(self._count - slot), self.buffer)
        self._count += 1

    def finish(self) -> None:
        self._sink.sync()
        chunks = (max(min(self._chunks[0], self._count), 1), *self._chunks[1:])
        sink = self._target.sink(Encoding((self._count, *self.shape), self.dtype, chunks), self._member)
        if rest := self._count % self._chunks[0]:
            sink.write(self._origin(self._count - rest), self.buffer[:rest])

    def _origin(self, entry: int) -> Shape:
        return (entry, *[0] * len(self.shape))


class Recorder:
    """The `record` of `with ooc.recorder(path) as record`."""

    def __init__(self, target: Target, room: int) -> None:
        self._target, self._room = target, room
        self._series: dict[str, _Series] = {}
        self._descriptions: dict[str, Any] = {}
        self._taken = set(target.taken)
        self._lock = threading.Lock()
        self._open = True
        # The first failure after which entries may be missing.
        self._failure: BaseException | None = None

    def __call__(self, name: str, value: Value) -> Value:
        """Append `value` to the array `name`, and return it.

        Args:
            name: The array's key in the recording. All its entries have one shape and type.
            value: A JAX or NumPy array, or a number.

        Example:
            >>> with ooc.recorder("losses.zarr") as record:
            ...     record("loss", 0.5)
            0.5
        """
        self._require_open(name)
        if not isinstance(name, str):
            raise TypeError(f"record takes a name and then a value, but its name is a {type(name).__name__}.")
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"The value for {name!r} is a {type(value).__name__}. record takes one JAX or NumPy array, "
                "or a number: record each leaf of a tree under its own name, and compute a lazy array first."
            )
        entry: Any = value if isinstance(value, jax.Array | np.ndarray | np.generic) else jnp.asarray(value)
        if jax.dtypes.issubdtype(entry.dtype, jax.dtypes.prng_key):
            raise TypeError(f"The value for {name!r} is a PRNG key. Record jax.random.key_data(key).")
        checked_dtype(entry.dtype, f"The value for {name!r}")
        narrowed = jax.dtypes.canonicalize_dtype(entry.dtype)
        if narrowed.kind in "iu" and narrowed != entry.dtype and np.any(entry.astype(narrowed) != entry):
            raise OverflowError(
                f"The value for {name!r} does not fit JAX's {narrowed}. Turn on jax_enable_x64."
            )
        _record.bind(entry, recorder=self, name=name)
        return value

    def _require_open(self, name: str) -> None:
        if not self._open:
            raise ValueError(
                f"{name!r} cannot be recorded, because the recording {self._target.name!r} has ended. "
                "A jitted function keeps the `record` that it was first traced with, so define it inside "
                "the `with` block, or pass `record` as a static argument."
            )

    def _append(self, name: str, entry: np.ndarray, *, compiled: bool) -> None:
        with self._lock:
            self._require_open(name)
            dtype = checked_dtype(entry.dtype, name)
            series = self._series.get(name)
            if series is not None and (entry.shape, dtype) != (series.shape, series.dtype):
                mismatch = ValueError(
                    f"{name!r} has entries of shape {series.shape} and dtype {series.dtype}, so one of shape "
                    f"{entry.shape} and dtype {dtype} cannot be stacked on them. Use another name."
                )
                # It stops a compiled program, whose later entries are then lost.
                self._failure = self._failure or (mismatch if compiled else None)
                raise mismatch
            try:
                (series or self._start(name, entry.shape, dtype)).append(entry)
            except BaseException as error:
                self._failure = self._failure or error
                raise

    def _start(self, name: str, shape: Shape, dtype: np.dtype) -> _Series:
        description, (member,) = describe({name: np.empty(0)}, self._taken)
        series = self._series[name] = _Series(self._target, member, shape, dtype, self._room // _SHARE)
        self._room -= series.buffer.nbytes
        self._taken.add(member)
        self._descriptions[name] = description["dict"][0]
        return series

    def _close(self) -> None:
        try:
            jax.effects_barrier()
        finally:
            with self._lock:
                self._open = False
            # JAX reports a callback's error as one of its own.
            if self._failure is not None:
                raise self._failure

    def _commit(self) -> None:
        for series in self._series.values():
            series.finish()
        names = sorted(self._series)
        self._target.facts = {"tree": {"dict": [self._descriptions[name] for name in names], "keys": names}}
        self._target.finish()
        self._target.publish()


@contextmanager
def recorder(path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Iterator[Recorder]:
    """Record values from inside `jit`, `scan`, `vmap` and `grad`.

    In `with ooc.recorder(path) as record:`, each `record("name", value)` appends one entry to the array
    `name` and returns `value`. Under `vmap` the whole batch is one entry. When the block ends normally
    the recording is committed, and `ooc.load(path)` gives a dict of the entries stacked along a first axis.

    Args:
        path: Where the recording goes: a Zarr group, local or in a bucket.
        overwrite: Whether to replace what is at `path`.
        **options: As for `ooc.config`. The entries' buffers take half of `memory`, and 64 MiB at most.

    Example:
        >>> with ooc.recorder("run.zarr") as record:
        ...     _ = jax.lax.scan(lambda x, _: (record("x", x) * 2, None), 1, length=3)
        >>> ooc.load("run.zarr")["x"].tolist()
        [1, 2, 4]
    """
    chosen = resolve(options)
    _check_jax()
    target = open_target(path, overwrite, chosen, group=True)
    if suffix_of(path) == ".npy":
        raise ValueError(f"{target.name!r} is a .npy file, but a recording is a group. Use a .zarr path.")
    record = Recorder(target, min(chosen.budget // 2, _BUFFER_BYTES))
    with target:
        target.begin()
        try:
            try:
                yield record
            except BaseException as error:
                if record._failure is None or not isinstance(error, Exception):
                    with suppress(Exception):
                        record._close()
                    raise
            record._close()
            record._commit()
        finally:
            # Compiled code keeps the recorder alive, but need not keep its buffers.
            record._series.clear()


def _evaluate(x: Any, *, recorder: Recorder, name: str) -> list:
    # Compiled code that was started earlier may still be running, and its entries come first.
    jax.effects_barrier()
    recorder._append(name, np.asarray(x), compiled=False)
    return []


def _differentiate(primals: Any, tangents: Any, **parameters: Any) -> tuple[list, list]:
    return _record.bind(*primals, **parameters), []


def _split(trace: Any, x: Any, **parameters: Any) -> Any:
    # Differentiating a scan moves whatever is the same in each turn out of the loop, effects included,
    # which would leave one entry for all turns. Only the caller tells that use of partial evaluation
    # from the one that separates the forward pass, where the entry must not be held back.
    if compat.is_hoisting_from_scan():
        x = trace.instantiate_const(x)
    return trace.default_process_primitive(_record, [x], parameters)


@functools.cache
def _check_jax() -> None:
    compat.check_stays_in_scan(_record, functools.partial(_record.bind, recorder=None, name=""))


@functools.cache
def _effects() -> Any:
    # Partial evaluation drops a step without results, unless it has the effect of a debugging callback.
    return callbacks.effects(True) | jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _batch(operands: Any, axes: Any, **parameters: Any) -> tuple[list, list]:
    return _record.bind(jnp.moveaxis(operands[0], axes[0], 0), **parameters), []


def _lower(context: Any, x: Any, *, recorder: Recorder, name: str) -> Any:
    def append(entry: np.ndarray) -> list:
        recorder._append(name, entry, compiled=True)
        return []

    return callbacks.lower(context, x, append, ordered=True)


_record = Primitive("ooc_record")
_record.multiple_results = True
_record.def_impl(_evaluate)
_record.def_effectful_abstract_eval(lambda x, **_: ([], _effects()))
partial_eval.custom_partial_eval_rules[_record] = _split
ad.primitive_jvps[_record] = _differentiate
batching.primitive_batchers[_record] = _batch
mlir.register_lowering(_record, _lower, cacheable=False)
