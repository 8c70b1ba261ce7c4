"""Hand results to JAX: as one array on any devices, or batch by batch."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding, make_single_device_sharding

from ooc import graph
from ooc.blocks.boxes import Shape, box_at
from ooc.blocks.memory import MemoryReader
from ooc.blocks.reader import Reader
from ooc.blocks.sink import Sink
from ooc.blocks.wrap import wrap
from ooc.errors import MemoryBudgetError
from ooc.graph import Node
from ooc.options import Options, available_memory
from ooc.scheduler import jobs
from ooc.scheduler.devices import find_devices, free_device_memory
from ooc.scheduler.exhaustion import replanning
from ooc.scheduler.feeder import new_buffer
from ooc.scheduler.fusion import fuse
from ooc.scheduler.plan import Output
from ooc.scheduler.planner import make_plan
from ooc.scheduler.programs import numpy_semantics
from ooc.scheduler.pushdown import push_down
from ooc.units import format_bytes, parse_bytes

# Batches are computed in blocks, so that each job has enough to do. One block is handed out while
# the next is made.
_BLOCK_SHARE, _LARGEST_BLOCK = 4, 128 * 2**20
_MOST_BUDGETS_TRIED = 8


class _HostShard(Sink):
    """A buffer that CPU devices then use in place."""

    in_memory = True

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.array = shape, dtype, new_buffer(shape, dtype)

    def write(self, origin: Shape, block: np.ndarray) -> None:
        self.array[box_at(origin, block.shape)] = block

    def reader(self) -> Reader:
        return MemoryReader(self.array)


@functools.partial(jax.jit, donate_argnums=0)
def _updated(x: jax.Array, block: jax.Array, origin: Shape) -> jax.Array:
    return lax.dynamic_update_slice(x, block, origin)


class _DeviceShard(Sink):
    """Filled tile by tile, so that the host never holds it."""

    in_memory = True

    def __init__(self, shape: Shape, dtype: np.dtype, device: Any) -> None:
        self.shape, self.dtype, self._lock = shape, dtype, threading.Lock()
        with numpy_semantics():
            self.array = jnp.zeros(shape, dtype, device=device)

    def write(self, origin: Shape, block: np.ndarray) -> None:
        with self._lock, numpy_semantics():
            self.array = _updated(
                self.array, np.ascontiguousarray(block).reshape(block.shape), origin
            ).block_until_ready()

    def reader(self) -> Reader:
        return wrap(self.array)


def to_jax(node: Node, device: Any, options: Options) -> jax.Array:
    sharding, options = _destination(node, device, options)
    return replanning(functools.partial(_sharded, node, sharding), options)


def _sharded(node: Node, sharding: Sharding, options: Options) -> jax.Array:
    owners: dict[Node, list[Any]] = defaultdict(list)
    _check_divisible(sharding, node.shape, "")
    for owner, box in sharding.addressable_devices_indices_map(node.shape).items():
        owners[
            graph.sliced(node, [range(n)[side] for n, side in zip(node.shape, box or (), strict=True)])
        ].append(owner)
    shards = list(owners)
    first = owners[shards[0]][0]
    on_host = first.platform == "cpu" and options.device_memory is None
    counted = on_host and len(sharding.device_set) == 1
    if not counted:
        nbytes = shards[0].nbytes * (len(shards) if first.platform == "cpu" else 1)
        free = free_device_memory(first, options.device_memory) or available_memory()
        if nbytes >= free:
            raise MemoryBudgetError(
                f"The result takes {format_bytes(nbytes)} on {first}, which has {format_bytes(free)} free. "
                "Shard it over more devices, take it in batches(), or write it to disk with store()."
            )
        if first.platform != "cpu" and options.executor is None:
            options = replace(options, device_memory=min(options.device_memory or free, free - nbytes))
    plan = make_plan(shards, [Output("memory" if counted else "device")] * len(shards), options)
    sinks = [
        _HostShard(x.shape, x.dtype) if on_host else _DeviceShard(x.shape, x.dtype, owners[x][0])
        for x in shards
    ]
    jobs.run(plan, sinks, options)
    placed = [
        jax.device_put(sink.array, owner)
        for x, sink in zip(shards, sinks, strict=True)
        for owner in owners[x]
    ]
    return jax.make_array_from_single_device_arrays(node.shape, sharding, placed).block_until_ready()


def batches(node: Node, size: int, axis: int, device: Any, options: Options) -> Iterator[jax.Array]:
    """Consecutive slices of `size` along `axis`. The last may be shorter."""
    if size < 1:
        raise ValueError(f"A batch of size {size} is empty. Pass a positive size.")
    axis = np.lib.array_utils.normalize_axis_index(axis, node.ndim)
    sharding, options = _destination(node, device, options)
    length = node.shape[axis]
    if not length:
        return iter(())
    for rows in {min(size, length), length % size or size}:
        advice = f" The axis has length {length}: slice it to a multiple of the batch size, or change that."
        _check_divisible(sharding, _rows(node, axis, 0, rows).shape, advice)

    rows, block_options = _blocks(node, size, axis, options)

    def on_their_way() -> Iterator[jax.Array]:
        x = _with_shared_parts_persisted(node, axis, options) if rows < length else node
        with ThreadPoolExecutor(1, "ooc-batches") as pool:
            coming = pool.submit(jobs.compute, [_rows(x, axis, 0, rows)], block_options)
            for start in range(0, length, rows):
                (block,) = coming.result()
                if start + rows < length:
                    coming = pool.submit(jobs.compute, [_rows(x, axis, start + rows, rows)], block_options)
                for offset in range(0, block.shape[axis], size):
                    # A copy, so that a batch that the caller keeps does not keep its block.
                    key = (*[slice(None)] * axis, slice(offset, offset + size))
                    yield _placed(block[key].copy(), sharding)

    def one_ahead() -> Iterator[jax.Array]:
        coming = on_their_way()
        batch = next(coming)
        for following in coming:
            yield batch
            batch = following
        yield batch

    return one_ahead()


def _placed(values: np.ndarray, sharding: Sharding) -> jax.Array:
    # The caller may have left x64 mode since asking for the batches.
    with numpy_semantics():
        return jax.device_put(values, sharding)


def _blocks(node: Node, size: int, axis: int, options: Options) -> tuple[int, Options]:
    """The length of the blocks that batches are cut from, and the options that compute one."""
    budget, batch_bytes = options.budget, _rows(node, axis, 0, size).nbytes

    def held(rows: int) -> int:
        # The caller holds one batch and the next is on its way, both copied out of the block.
        return _rows(node, axis, 0, rows).nbytes + 2 * batch_bytes

    def checked(rows: int, memory: int) -> Options:
        trial = replace(options, memory=max(memory - held(rows), 1), progress=False)
        for start in {0, (node.shape[axis] - 1) // rows * rows}:
            make_plan([_rows(node, axis, start, rows)], [Output("memory")], trial)
        return trial

    per_block = min(budget // _BLOCK_SHARE, _LARGEST_BLOCK) // max(batch_bytes, 1)
    if per_block > 1:
        # A power of two, like the default chunks, so that blocks tend to end where chunks do.
        rows = size << (per_block.bit_length() - 1)
        with suppress(MemoryBudgetError):
            return rows, checked(rows, budget)
    memory, tries = budget, 0
    while True:
        try:
            trial = checked(size, memory)
            break
        except MemoryBudgetError as error:
            # No budget helps if the device's memory or a worker's limit is what is too small.
            if error._enough_memory is None or (tries := tries + 1) > _MOST_BUDGETS_TRIED:
                raise
            # It is the rounded figure that the user will pass.
            wanted = max(error._enough_memory + held(size), memory + 1)
            memory = parse_bytes(format_bytes(wanted * 1.006), "memory")
    if memory > budget:
        raise MemoryBudgetError(
            f'Batches of {format_bytes(batch_bytes)} do not fit in memory="{format_bytes(budget)}" with '
            f'those that are read ahead and the work that makes them. Pass memory="{format_bytes(memory)}" '
            "or more, or a smaller size."
        )
    return size, trial


def _rows(x: Node, axis: int, start: int, count: int) -> Node:
    return graph.sliced(
        x, [range(n)[start : start + count] if i == axis else range(n) for i, n in enumerate(x.shape)]
    )


def _with_shared_parts_persisted(x: Node, axis: int, options: Options) -> Node:
    """`x` with the values that every block needs, such as a mean over all rows, computed once."""
    (x,) = push_down([x])
    needed = fuse(push_down([_rows(x, axis, max(x.shape[axis] - 2, 0), 2)])).kept
    shared = [node for node in graph.walk([x], lambda n: () if n in needed else n.operands) if node in needed]
    return graph.substitute([x], dict(zip(shared, jobs.persist(shared, options), strict=True)))[0]


def _destination(node: Node, device: Any, options: Options) -> tuple[Sharding, Options]:
    """Where the result goes, and options that compute it there unless they name another device."""
    if jax.dtypes.canonicalize_dtype(node.dtype) != node.dtype:
        narrow = jax.dtypes.canonicalize_dtype(node.dtype)
        raise TypeError(
            f"JAX would silently narrow this {node.dtype} array, because its x64 mode is off. "
            f"Call .astype(np.{narrow}) first, or turn on jax_enable_x64."
        )
    if isinstance(device, Sharding):
        return device, options
    names = (
        options.device
        if device is None
        else tuple(map(str, device))
        if isinstance(device, list | tuple)
        else str(device)
    )
    sharding = make_single_device_sharding(find_devices(names)[0])
    # The devices of this process mean nothing to a cluster's workers.
    return sharding, options if options.executor is not None else replace(options, device=names)


def _check_divisible(sharding: Sharding, shape: Shape, advice: str) -> None:
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"An array of shape {shape} cannot be split evenly by {sharding}.{advice}"
        ) from error
