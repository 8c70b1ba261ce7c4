"""A .npy file whose rows are read as JAX arrays, and changed in place by flushes that are all or nothing."""

import math
import operator
import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NoReturn, Self

import jax
import numpy as np
from numpy.typing import DTypeLike

from ooc.array import Array
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import checked_dtype, is_inexact
from ooc.blocks.io import redo_log
from ooc.blocks.io.places import LocalPlace
from ooc.blocks.io.remote import is_url
from ooc.blocks.opening import locate
from ooc.blocks.reader import Reader
from ooc.blocks.workspaces.scratch import checked_scratch
from ooc.errors import MemoryBudgetError
from ooc.options import Options, resolve
from ooc.row_store import storage
from ooc.row_store.indexing import RowSelection, select
from ooc.row_store.pending import PendingRows, Pool, shared_pool
from ooc.scheduler.runtime.devices import find_devices
from ooc.units import format_bytes

# A read this small is lost in the runtime's own allowance, so no budget refuses it.
_NEGLIGIBLE_BYTES = 2**22
_ALIGNMENT = 64


class Table:
    """What `ooc.memmap` returns."""

    def __init__(self, file: storage.TableFile, mode: str, options: Options, pool: Pool) -> None:
        self._claim: storage.Claim | None = None
        self._file, self._mode, self._options, self._pool = file, mode, options, pool
        self._device = _device(options)
        self._pending = PendingRows(
            pool, _overflow_folder(file.path, options), len(self), file.rows.row_bytes
        )

    @property
    def shape(self) -> Shape:
        return self._file.shape

    @property
    def dtype(self) -> np.dtype:
        return self._file.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"ooc.memmap({self._file.path!r}, mode={self._mode!r}, shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise TypeError(
                f"{self._file.path!r} holds {self.dtype}, which JAX would narrow to 32 bits. Turn on "
                "jax_enable_x64, or make a 32-bit table with ooc.open(path).astype(...).store(...)."
            )
        # Even while a caller traces, these rows are a value and not a step of the program.
        with jax.core.eval_context():
            return jax.device_put(self._get(key), self._device)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._change(key, values, add=False)

    def add(self, rows: Any, values: Any) -> None:
        """Add `values` to `rows`. Unlike `m[rows] += values`, a repeated row gets all of its values."""
        self._change(rows, values, add=True)

    def flush(self) -> None:
        """Commit every change since the last flush, all or nothing."""
        flush(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.flush()
        else:
            with self._pool.lock:
                self._forget()

    def __del__(self) -> None:
        if self._claim and self._claim.folder.held and self._pending.count:
            message = f"Changes to {self._file.path!r} were never flushed, and are lost. Call flush()."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A table is on disk, so it cannot become a NumPy array without a copy.")
        return np.asarray(self._get(slice(None)), dtype)

    def __ooc_reader__(self) -> Reader:
        with self._pool.lock:
            return self._file.reader()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A table cannot be pickled or copied. Flush it, and open its path where it is needed."
        )

    def _select(self, key: Any) -> RowSelection:
        _refuse_tracers(key)
        return select(key, self.shape, self._file.path)

    def _get(self, key: Any) -> np.ndarray:
        selection = self._select(key)
        size = math.prod(selection.shape) * self.dtype.itemsize
        if size > max(self._pool.budget * 7 // 8, _NEGLIGIBLE_BYTES):
            raise MemoryBudgetError(
                f"{len(selection.rows):,} rows of {self._file.path!r} take {format_bytes(size)}, too much "
                f'for memory="{format_bytes(self._pool.budget)}". Read fewer at a time, compute lazily on '
                f'ooc.asarray(table), or pass memory="{format_bytes(size * 1.15)}" or more.'
            )
        # JAX takes over an aligned buffer without copying it.
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        result = raw[start : start + size].view(self.dtype).reshape(len(selection.rows), *selection.inner)
        with self._pool.lock, self._file.steady():
            # Pending rows leave this much of the budget free in any case.
            self._pool.make_room(size - self._pool.budget * 3 // 8)
            for place, rows in selection.pieces(self._pending.piece_rows):
                result[place] = self._read(rows)[(slice(None), *selection.within)]
        return result.reshape(selection.shape)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        values = self._pending.read(rows, self._file.rows).reshape(-1)
        return values.view(self._file.stored_dtype).reshape(len(rows), *self.shape[1:])

    def _change(self, key: Any, given: Any, *, add: bool) -> None:
        if self._mode == "r":
            raise ValueError(f'{self._file.path!r} is open read-only. Open it with mode="r+" to change it.')
        selection = self._select(key)
        values = self._values(given, selection.shape, add)
        if not values.size:
            return
        with self._pool.lock:
            self._take_claim()
            with self._file.steady():
                for place, rows in selection.pieces(self._pending.piece_rows):
                    self._change_piece(rows, selection.within, selection.values_for(values, place), add)

    def _change_piece(self, rows: np.ndarray, within: tuple, values: np.ndarray, add: bool) -> None:
        # Counted from the end, so that the last value for a repeated row wins, as in NumPy.
        distinct, last, inverse = np.unique(rows[::-1], return_index=True, return_inverse=True)
        last = len(rows) - 1 - last
        if add or within:
            block = self._read(distinct)
        else:
            block = np.empty((len(distinct), *self.shape[1:]), self._file.stored_dtype)
        part = block[(slice(None), *within)]
        if add and not is_inexact(self.dtype):
            values = values.astype(self.dtype, copy=False)
        if not add:
            part[...] = values[last]
        elif len(distinct) == len(rows):
            np.add(part, values[last], out=part, casting="unsafe")
        else:
            np.add.at(part, inverse[::-1], values)
        self._pending.write(distinct, block.reshape(len(distinct), -1).view(np.uint8))

    def _values(self, given: Any, shape: Shape, add: bool) -> np.ndarray:
        """`given` broadcast to `shape`, after every check that could otherwise stop a change half way."""
        _refuse_tracers(given)
        if isinstance(given, Array):
            given = given.compute(**vars(self._options) | {"memory": self._pool.budget})
        values = np.asarray(given)
        checked_dtype(values.dtype, f"The value for {self._file.path!r}")
        if _rank(values.dtype) > _rank(self.dtype) and (add or values.dtype.kind == "c"):
            raise TypeError(
                f"Values of dtype {values.dtype} would lose a part in {self._file.path!r}, which holds "
                f"{self.dtype}. Convert them with astype first."
            )
        if isinstance(given, int | float | list | tuple):
            # As in NumPy, Python's numbers take the table's type, and raise if they do not fit it.
            values = np.asarray(given, self.dtype)
        extra = max(values.ndim - len(shape), 0)
        try:
            return np.broadcast_to(values.reshape(values.shape[extra:]), shape)
        except ValueError:
            raise ValueError(
                f"Values of shape {values.shape} do not fit the shape {shape} chosen in {self._file.path!r}."
            ) from None

    def _take_claim(self) -> None:
        """Held from the first change to the flush, so that two writers never build on the same rows."""
        if self._claim is None or not self._claim.folder.held:
            try:
                self._claim = storage.Claim(self._file.path)
            except BlockingIOError as error:
                error.strerror = f"{error.strerror} An open table counts as writing until it is flushed."
                raise

    def _forget(self) -> None:
        self._pending.clear()
        if self._claim is not None:
            self._claim.end()
            self._claim = None


def _rank(dtype: np.dtype) -> int:
    return (dtype.kind != "b") + is_inexact(dtype) + (dtype.kind == "c")


def _refuse_tracers(value: Any) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in (value if isinstance(value, tuple) else (value,))):
        raise TypeError(
            "A table cannot be read or changed with values that JAX is tracing. Read the rows before "
            "the jitted or differentiated function, pass them in, and write what it returns."
        )


def _overflow_folder(path: str, options: Options) -> str:
    # Beside the table by default: its disk must have room for the journal anyway.
    if options.scratch is None or is_url(options.scratch):
        return os.path.dirname(path)
    return checked_scratch(options.scratch, None)


def _device(options: Options) -> Any:
    """None leaves rows uncommitted on JAX's default device, so that they can follow other operands."""
    return None if options.device is None else find_devices(options.device)[0]


def memmap(
    path: str | os.PathLike[str],
    *,
    mode: str = "r+",
    shape: int | Iterable[int] | None = None,
    dtype: DTypeLike | None = None,
    **options: Any,
) -> Table:
    """A .npy file as a table whose rows are read and changed in place, within a memory budget.

    `m[rows]` is a JAX array; `m[rows] = values` and `m.add(rows, values)` change rows; `m.flush()`, or the
    normal end of a `with` block, commits the changes, all or nothing. `mode` is "r", "r+", or "w+", which
    replaces the file with zeros of `shape` and `dtype` (float32 by default). Tables that are given no
    `memory` share one budget.
    """
    chosen = resolve(options)
    if mode not in ("r", "r+", "w+"):
        raise ValueError(f'mode={mode!r} is unknown. Pass "r" to read, "r+" to change or "w+" to create.')
    real = _real_path(path)
    sides = None if shape is None else _checked_shape(shape)
    kind = None if dtype is None else checked_dtype(dtype, repr(real))
    pool = Pool(chosen.budget) if options.get("memory") is not None else shared_pool(chosen)
    if mode == "w+":
        if sides is None:
            raise ValueError(f'mode="w+" needs the shape of the table. Pass shape= to create {real!r}.')
        kind = np.dtype(np.float32) if kind is None else kind
        # Before the old file goes, whatever else could fail.
        _check_row_fits(real, math.prod(sides[1:]) * kind.itemsize, pool)
        _device(chosen)
        _overflow_folder(real, chosen)
        storage.create(real, sides, kind)
    elif not os.path.exists(real):
        raise FileNotFoundError(f'{real!r} does not exist. Pass mode="w+" and shape= to create it.')
    file = storage.TableFile(real, writable=mode != "r")
    for name, asked, found in (("shape", sides, file.shape), ("dtype", kind, file.dtype)):
        if asked is not None and asked != found:
            raise ValueError(
                f"{real!r} has {name} {found}, not {asked}. Leave {name}= out to use the file's."
            )
    _check_row_fits(real, file.rows.row_bytes, pool)
    return Table(file, mode, chosen, pool)


def _real_path(path: str | os.PathLike[str]) -> str:
    place = locate(path, None, None)
    if not isinstance(place, LocalPlace):
        raise ValueError(f"{place.name} is a URL, and a table is a local file. Download it, or use ooc.open.")
    if os.path.isdir(place.address):
        raise IsADirectoryError(
            f"{place.name} is a folder, and a table is a .npy file. Convert a Zarr array with "
            'ooc.open(path).store("table.npy").'
        )
    if os.path.exists(place.address) and not os.path.isfile(place.address):
        raise ValueError(f"{place.name} is a device or a pipe, and a table is a .npy file.")
    return os.path.realpath(place.address)


def _checked_shape(shape: Any) -> Shape:
    sides = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if not sides or min(sides) < 0:
        raise ValueError(f"shape={shape!r} is not a table's. It needs one axis or more, and none negative.")
    return sides


def _check_row_fits(path: str, row_bytes: int, pool: Pool) -> None:
    if row_bytes > max(pool.budget // 8, _NEGLIGIBLE_BYTES):
        raise MemoryBudgetError(
            f"Each row of {path!r} takes {format_bytes(row_bytes)}, and rows are handled whole. "
            f'Pass memory="{format_bytes(row_bytes * 8.1)}" or more, or give the table shorter rows.'
        )


def flush(*tables: Table) -> None:
    """Commit the changes to several `ooc.memmap` tables as one: after a kill, all have them or none has."""
    for table in tables:
        if not isinstance(table, Table):
            raise TypeError(
                f"flush takes tables from ooc.memmap, one to an argument, not {type(table).__name__}."
            )
    with ExitStack() as stack:
        for pool in sorted({table._pool for table in tables}, key=id):
            stack.enter_context(pool.lock)
        changed = [table for table in dict.fromkeys(tables) if table._pending.count]
        changes = []
        for table in changed:
            table._take_claim()
            table._file.check()
            pending, rows = table._pending, table._file.rows
            changes.append(
                redo_log.Change(rows, pending.count, pending.batches(), pending.piece_rows * rows.row_bytes)
            )
        redo_log.commit(changes)
        for table in tables:
            table._forget()
