"""Hand a result to JAX batch by batch, computing ahead of the caller."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ooc import graph
from ooc.errors import MemoryBudgetError
from ooc.graph import Node
from ooc.jobs import compute as jobs
from ooc.jobs.to_jax import check_divisible, placement
from ooc.options import Options
from ooc.scheduler.executors.choice import machine_for
from ooc.scheduler.fusion.cuts import fuse
from ooc.scheduler.fusion.pushdown import push_down
from ooc.scheduler.plan import Output
from ooc.scheduler.planning.planner import make_plan
from ooc.scheduler.runtime.compiler import numpy_semantics
from ooc.units import format_bytes, parse_bytes

# Batches are computed in blocks, so that each job has enough to do. One block is handed out while
# the next is made.
_BLOCK_SHARE, _LARGEST_BLOCK = 4, 128 * 2**20
_MOST_BUDGETS_TRIED = 8


def batches(node: Node, size: int, axis: int, device: Any, options: Options) -> Iterator[jax.Array]:
    """Consecutive slices of `size` along `axis`. The last may be shorter."""
    if size < 1:
        raise ValueError(f"A batch of size {size} is empty. Pass a positive size.")
    axis = np.lib.array_utils.normalize_axis_index(axis, node.ndim)
    sharding, options = placement(node, device, options)
    length = node.shape[axis]
    if not length:
        return iter(())
    for rows in {min(size, length), length % size or size}:
        advice = f" The axis has length {length}: slice it to a multiple of the batch size, or change that."
        check_divisible(sharding, _rows(node, axis, 0, rows).shape, advice)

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

    def reserved(rows: int) -> int:
        # The caller holds one batch and the next is on its way, both copied out of the block.
        return _rows(node, axis, 0, rows).nbytes + 2 * batch_bytes

    def checked(rows: int, memory: int) -> Options:
        trial = replace(options, memory=max(memory - reserved(rows), 1), progress=False)
        for start in {0, (node.shape[axis] - 1) // rows * rows}:
            make_plan([_rows(node, axis, start, rows)], [Output("memory")], machine_for(trial))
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
            wanted = max(error._enough_memory + reserved(size), memory + 1)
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
    needed = fuse(push_down([_rows(x, axis, max(x.shape[axis] - 2, 0), 2)]), machine_for(options)).kept
    shared = [node for node in graph.walk([x], lambda n: () if n in needed else n.operands) if node in needed]
    return graph.substitute([x], dict(zip(shared, jobs.persist(shared, options), strict=True)))[0]
