"""Read the tiles of coming steps into reused buffers, and hold those that later steps need again."""

from __future__ import annotations

import math
import mmap
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ooc.blocks.boxes import Shape, corner
from ooc.graph import Node
from ooc.scheduler.program import Load
from ooc.scheduler.reading.fetch import fetch
from ooc.scheduler.runtime.compiler import numpy_semantics
from ooc.scheduler.stage import Stage, Step

Submit = Callable[..., Future]

# JAX uses a host buffer in place only if it is aligned to this.
_ALIGNMENT = 64
_OWN_MAPPING_BYTES = 2**21
_POISONED_BYTES = 2**18


def new_buffer(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Aligned, and full of NaN where that is cheap, so that padding that reaches a result shows."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= _OWN_MAPPING_BYTES:
        # Unlike the allocator's memory, a mapping goes back to the system as soon as the stage ends.
        mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, dtype).reshape(shape)
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    if nbytes < _POISONED_BYTES or dtype.kind == "b":
        raw.fill(1 if dtype.kind == "b" else 0xFF)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


@dataclass(eq=False)
class LoadedTile:
    """A tile that is being read or is ready."""

    shelf: _Shelf
    future: Future
    buffer: np.ndarray | None
    users: int = 0

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.shelf.taken -= 1
            if self.buffer is not None:
                self.shelf.free.append(self.buffer)


@dataclass(eq=False)
class _Shelf:
    """The tiles of one array and shape, on the host or on the device."""

    capacity: int = 0
    taken: int = 0
    free: list[np.ndarray] = field(default_factory=list)
    # The tiles that each load holds, least recently used first.
    holders: list[OrderedDict[Shape, LoadedTile]] = field(default_factory=list)

    def find(self, origin: Shape) -> LoadedTile | None:
        return next((held[origin] for held in self.holders if origin in held), None)


class _Holder:
    """One load's share of a shelf."""

    def __init__(self, shelf: _Shelf, held: int, ahead: int) -> None:
        self.shelf, self.limit = shelf, held
        self.tiles: OrderedDict[Shape, LoadedTile] = OrderedDict()
        shelf.holders.append(self.tiles)
        shelf.capacity += held + ahead

    def take(self, origin: Shape, start: Callable[[], LoadedTile]) -> LoadedTile:
        """The tile at `origin`, with one use for the caller to release."""
        entry = self.tiles.get(origin)
        if entry is None:
            entry = self.shelf.find(origin)
            if len(self.tiles) == self.limit:
                self.tiles.popitem(last=False)[1].release()
            if entry is None:
                entry = start()
                self.shelf.taken += 1
            entry.users += 1
            self.tiles[origin] = entry
        self.tiles.move_to_end(origin)
        entry.users += 1
        return entry


@dataclass
class _Feed:
    load: Load
    node: Node
    shape: Shape
    device: _Holder
    # None where the device computes in host memory.
    host: _Holder | None

    def origin(self, at: Shape) -> Shape:
        return tuple(0 if x is None else at[x] * n for x, n in zip(self.load.labels, self.shape, strict=True))


class Prefetcher:
    def __init__(
        self, stage: Stage, device: Any, separate: bool, submit: Callable[[Node, Shape], Submit]
    ) -> None:
        """`submit` says how to run the reads of a node's tiles: in a thread, or at once."""
        self._device, self._submit = device, submit
        tiling, shelves = stage.tiling, dict[tuple, _Shelf]()
        holds = iter(zip(tiling.held, tiling.host_held, strict=True))
        self._feeds: list[list[_Feed]] = []
        for phase in stage.program.phases:
            feeds: dict[tuple, _Feed] = {}
            self._feeds.append([])
            for load in phase.loads:
                shape, limits = load.tile_shape(tiling.tile), next(holds)
                looped = tuple(x if x is not None and stage.counts[x] > 1 else None for x in load.labels)
                if (load.input, shape, looped) not in feeds:
                    ahead = tiling.depth * any(x is not None for x in looped)
                    holders = [
                        _Holder(shelves.setdefault((load.input, shape, tier), _Shelf()), limit, ahead)
                        for tier, limit in enumerate(limits[: 1 + separate])
                    ]
                    host = holders[1] if separate else None
                    feeds[load.input, shape, looped] = _Feed(
                        load, stage.inputs[load.input], shape, holders[0], host
                    )
                self._feeds[-1].append(feeds[load.input, shape, looped])

    def close(self) -> None:
        """Free the tiles now. They and their shelves refer to each other, and would await the collector."""
        for feed in (feed for feeds in self._feeds for feed in feeds):
            for holder in filter(None, (feed.device, feed.host)):
                holder.tiles.clear()
                holder.shelf.free.clear()

    def abstract_tiles(self, phase: int) -> list[jax.ShapeDtypeStruct]:
        sharding = jax.sharding.make_single_device_sharding(self._device)
        return [
            jax.ShapeDtypeStruct(feed.shape, feed.node.dtype, sharding=sharding)
            for feed in self._feeds[phase]
        ]

    def has_room(self, step: Step) -> bool:
        wanted: dict[_Shelf, set[Shape]] = {}
        for feed in self._feeds[step.phase]:
            origin = feed.origin(step.at)
            for holder in (feed.device, feed.host):
                if holder is None or holder.shelf.find(origin):
                    break
                wanted.setdefault(holder.shelf, set()).add(origin)
        return all(shelf.taken + len(origins) <= shelf.capacity for shelf, origins in wanted.items())

    def request(self, step: Step) -> tuple[list[Future], list[LoadedTile]]:
        """The step's tiles on the device, and the entries to release once its kernel has finished."""
        entries: list[LoadedTile] = []
        futures = [self._tile(feed, feed.origin(step.at), entries) for feed in self._feeds[step.phase]]
        return futures, entries

    def _tile(self, feed: _Feed, origin: Shape, entries: list[LoadedTile]) -> Future:
        def read(holder: _Holder) -> LoadedTile:
            free, submit = holder.shelf.free, self._submit(feed.node, feed.shape)
            buffer = free.pop() if free else new_buffer(feed.shape, feed.node.dtype)
            return LoadedTile(holder.shelf, submit(self._read, feed, origin, buffer), buffer)

        def transfer() -> LoadedTile:
            host = feed.host
            assert host
            entries.append(host.take(origin, lambda: read(host)))
            return LoadedTile(
                feed.device.shelf,
                self._submit(feed.node, feed.shape)(self._transfer, entries[-1].future),
                None,
            )

        entry = feed.device.take(origin, transfer if feed.host else lambda: read(feed.device))
        entries.append(entry)
        return entry.future

    def _read(self, feed: _Feed, origin: Shape, buffer: np.ndarray) -> Any:
        index = [
            range(i, min(i + n, size)) for i, n, size in zip(origin, feed.shape, feed.node.shape, strict=True)
        ]
        fetch(feed.node, index, corner(buffer, map(len, index)))
        # A compiled kernel takes an aligned host buffer as it is.
        return buffer

    def _transfer(self, read: Future) -> jax.Array:
        # A job may run while the caller is tracing a function.
        with numpy_semantics(), jax.ensure_compile_time_eval():
            x = jax.device_put(read.result(), self._device)
            # A CPU device would otherwise share the host buffer, which is about to be reused.
            return (jnp.copy(x) if self._device.platform == "cpu" else x).block_until_ready()
