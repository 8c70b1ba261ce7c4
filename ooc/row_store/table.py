"""A .npy file whose rows are read as JAX arrays, and changed in place by flushes that are all or nothing."""

import math
import operator
import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn, Self

import jax
import numpy as np
from numpy.typing import DTypeLike

from ooc.array import Array
from ooc.blocks.boxes import Shape
from ooc.blocks.dtypes import FLOAT8, checked_dtype, is_inexact
from ooc.blocks.io import redo_log
from ooc.blocks.io.durable import explaining_no_space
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

# The process is allowed 350 MiB beyond its budget for JAX's runtime. A read this small fits in that, so
# no budget refuses it.
_NEGLIGIBLE_BYTES = 2**22
_ALIGNMENT = 64


class Table:
    """The rows of a .npy file, as `ooc.memmap` returns them.

    It has the `shape`, `dtype`, `ndim`, `size` and `nbytes` of the file. In a `with` block it is flushed
    at a normal exit, and goes back to its last flush after an exception.

    Example:
        >>> with ooc.memmap("t.npy", mode="w+", shape=(4, 2)) as table:
        ...     table[0] = 1
        >>> np.load("t.npy")[0].tolist()
        [1.0, 1.0]
    """

    def __init__(self, file: storage.TableFile, mode: str, options: Options, pool: Pool) -> None:
        self._write_lock: storage.WriteLock | None = None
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
        """The newest values of some rows, flushed or not, as a JAX array that later changes leave alone.

        Args:
            key: The rows: an integer, a slice, an array of integers or a mask. Integers and slices may
                follow for the other axes.

        Example:
            >>> table = ooc.memmap("t.npy", mode="w+", shape=(100, 8))
            >>> table[[3, 99], :4].shape
            (2, 4)
        """
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise TypeError(
                f"{self._file.path!r} holds {self.dtype}, which JAX would narrow to 32 bits. Turn on "
                "jax_enable_x64, or make a 32-bit table with ooc.open(path).astype(...).store(...)."
            )
        # Even while a caller traces, these rows are a value and not a step of the program.
        with jax.core.eval_context():
            return jax.device_put(self._get(key), self._device)

    def __setitem__(self, key: Any, values: Any) -> None:
        """Assign to some rows. The file changes at the next flush.

        Args:
            key: The rows, as for reading. A repeated row keeps the last of its values.
            values: What to assign, broadcast to the shape of `table[key]`.

        Example:
            >>> with ooc.memmap("t.npy", mode="w+", shape=4) as table:
            ...     table[1:3] = [5, 6]
            >>> table[:].tolist()
            [0.0, 5.0, 6.0, 0.0]
        """
        self._change(key, values, add=False)

    def add(self, rows: Any, values: Any) -> None:
        """Add to some rows. The file changes at the next flush.

        Args:
            rows: The rows, as for reading. Unlike in `table[rows] += values`, a repeated row gets all of
                its values.
            values: What to add, broadcast to the shape of `table[rows]`.

        Example:
            >>> with ooc.memmap("t.npy", mode="w+", shape=3) as table:
            ...     table.add([0, 2, 2], 1.5)
            >>> table[:].tolist()
            [1.5, 0.0, 3.0]
        """
        self._change(rows, values, add=True)

    def flush(self) -> None:
        """Commit every change since the last flush, all or nothing.

        If it fails, the table keeps its changes, and can be flushed again.

        Example:
            >>> table = ooc.memmap("t.npy", mode="w+", shape=2)
            >>> table[0] = 7
            >>> table.flush()
            >>> np.load("t.npy").tolist()
            [7.0, 0.0]
        """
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
        if self._write_lock and self._write_lock.folder.is_locked and self._pending.count:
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
        with self._pool.lock, self._file.settled():
            # Pending rows take half of the budget at most and pieces an eighth, so three eighths are
            # always free. Only a larger result has to push pending rows out to disk.
            with self._explaining_no_space("Nothing was read"):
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
            self._lock_for_writing()
            with self._file.settled():
                for place, rows in selection.pieces(self._pending.piece_rows):
                    done = f"Of the {len(selection.rows):,} rows given, the first {place.start:,} changed"
                    with self._explaining_no_space(done if place.start else "No row changed"):
                        self._change_piece(rows, selection.within, selection.values_for(values, place), add)

    def _explaining_no_space(self, outcome: str) -> AbstractContextManager[None]:
        return explaining_no_space(
            self._file.path,
            f"{outcome}, and the table still has its earlier changes. Changed rows that do not fit in "
            f"memory wait in {self._pending.folder!r}: free some space there, or pass a larger memory=.",
        )

    def _change_piece(self, rows: np.ndarray, within: tuple, values: np.ndarray, add: bool) -> None:
        # Counted from the end, so that the last value for a repeated row wins, as in NumPy.
        distinct, last, inverse = np.unique(rows[::-1], return_index=True, return_inverse=True)
        last = len(rows) - 1 - last
        if add or within:
            updated = self._read(distinct)
        else:
            updated = np.empty((len(distinct), *self.shape[1:]), self._file.stored_dtype)
        part = updated[(slice(None), *within)]
        if add and not is_inexact(self.dtype):
            values = values.astype(self.dtype, copy=False)
        if not add:
            part[...] = values[last]
        elif len(distinct) == len(rows):
            np.add(part, values[last], out=part, casting="unsafe")
        else:
            np.add.at(part, inverse[::-1], values)
        self._pending.write(distinct, updated.reshape(len(distinct), -1).view(np.uint8))

    def _values(self, given: Any, shape: Shape, add: bool) -> np.ndarray:
        """`given` broadcast to `shape`, after every check that could otherwise stop a change half way."""
        _refuse_tracers(given)
        if isinstance(given, Array):
            given = given.compute(**vars(self._options) | {"memory": self._pool.budget})
        values = np.asarray(given)
        checked_dtype(values.dtype, f"The value for {self._file.path!r}")
        if _generality(values.dtype) > _generality(self.dtype) and (add or values.dtype.kind == "c"):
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

    def _lock_for_writing(self) -> None:
        """The lock lasts from the first change to the flush, so no two writers add to the same old rows."""
        if self._write_lock is None or not self._write_lock.folder.is_locked:
            try:
                with explaining_no_space(self._file.path, "No row changed. Free some space."):
                    self._write_lock = storage.WriteLock(self._file.path)
            except BlockingIOError as error:
                error.strerror = f"{error.strerror} An open table counts as writing until it is flushed."
                raise

    def _forget(self) -> None:
        self._pending.clear()
        if self._write_lock is not None:
            self._write_lock.release()
            self._write_lock = None


def _generality(dtype: np.dtype) -> int:
    """0 for booleans, 1 for integers, 2 for floats and 3 for complex numbers."""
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

    `table[rows]` is a JAX array. `table[rows] = values` and `table.add(rows, values)` change rows.
    `table.flush()`, or the normal end of a `with` block, commits the changes, all or nothing.

    Args:
        path: A local .npy file in C order.
        mode: "r" to read, "r+" to read and change, or "w+" to replace the file at once with zeros.
        shape: The shape to create with "w+". In the other modes it is checked against the file's.
        dtype: The dtype to create with "w+", float32 by default. In the other modes it is checked.
        **options: As for `ooc.config`. A table with its own `memory` has that budget to itself, and all
            others share one. Changed rows that do not fit wait in `scratch`, or else beside the file.
            `device` is where the rows that are read go.

    Example:
        >>> with ooc.memmap("embeddings.npy", mode="w+", shape=(1000, 2)) as table:
        ...     table[7] = [1, 2]
        ...     table.add([7, 8], 0.5)
        >>> ooc.memmap("embeddings.npy", mode="r")[7:9].tolist()
        [[1.5, 2.5], [0.5, 0.5]]
    """
    chosen = resolve(options)
    if mode not in ("r", "r+", "w+"):
        raise ValueError(f'mode={mode!r} is unknown. Pass "r" to read, "r+" to change or "w+" to create.')
    real = _real_path(path)
    sides = None if shape is None else _checked_shape(shape)
    kind = None if dtype is None else checked_dtype(dtype, repr(real))
    if kind is not None and kind in FLOAT8:
        raise TypeError(f"{real!r} is a .npy file, which cannot hold {kind}. Pass a wider dtype.")
    pool = Pool(chosen.budget) if options.get("memory") is not None else shared_pool(chosen)
    if mode == "w+":
        if sides is None:
            raise ValueError(f'mode="w+" needs the shape of the table. Pass shape= to create {real!r}.')
        kind = np.dtype(np.float32) if kind is None else kind
        # Before the old file goes, whatever else could fail.
        _check_row_fits(real, math.prod(sides[1:]) * kind.itemsize, pool)
        _device(chosen)
        _overflow_folder(real, chosen)
        with explaining_no_space(real, "The table was not created. Free some space."):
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
            f"Each row of {path!r} takes {format_bytes(row_bytes)}, and a row is never split. "
            f'Pass memory="{format_bytes(row_bytes * 8.1)}" or more, or give the table shorter rows.'
        )


def flush(*tables: Table) -> None:
    """Commit the changes to several tables as one: after a kill, all have them or none has.

    Args:
        *tables: Tables from `ooc.memmap`.

    Example:
        >>> means = ooc.memmap("means.npy", mode="w+", shape=2)
        >>> scales = ooc.memmap("scales.npy", mode="w+", shape=2)
        >>> means[0], scales[0] = 0.5, 2.0
        >>> ooc.flush(means, scales)
        >>> np.load("means.npy").tolist(), np.load("scales.npy").tolist()
        ([0.5, 0.0], [2.0, 0.0])
    """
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
            table._lock_for_writing()
            table._file.check()
            pending, rows = table._pending, table._file.rows
            changes.append(
                redo_log.Change(rows, pending.count, pending.batches(), pending.piece_rows * rows.row_bytes)
            )
        redo_log.commit(changes)
        for table in tables:
            table._forget()
