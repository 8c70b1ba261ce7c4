"""Read the tiles of coming steps into reused buffers, and keep those that later steps need again."""

from __future__ import annotations

import gc
import math
import mmap
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ooc.blocks.boxes import Shape, corner
from ooc.graph import Node
from ooc.kernel import numpy_semantics
from ooc.scheduler.program import Load
from ooc.scheduler.reading.fetch import fetch
from ooc.scheduler.runtime.compiler import own_copy
from ooc.scheduler.stage import Stage, Step

Submit = Callable[..., Future]

# JAX uses a host buffer in place only if it is aligned to this.
_ALIGNMENT = 64
# The size of a huge page, with which a buffer is quicker to touch for the first time (benchmark: moments).
_OWN_MAPPING_BYTES = 2**21
# Filling a buffer up to this size costs next to nothing.
_POISONED_BYTES = 2**18
# The first is nearly always enough. The others are for a busy machine.
_PAUSES = (1e-4, 1e-3, 0.01, 0.1, 0.5)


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
    # The tiles that each load keeps, least recently used first.
    keepers: list[OrderedDict[Shape, LoadedTile]] = field(default_factory=list)

    def find(self, origin: Shape) -> LoadedTile | None:
        return next((kept[origin] for kept in self.keepers if origin in kept), None)


class _Keeper:
    """One load's share of a shelf."""

    def __init__(self, shelf: _Shelf, kept: int, ahead: int) -> None:
        self.shelf, self.limit = shelf, kept
        self.tiles: OrderedDict[Shape, LoadedTile] = OrderedDict()
        shelf.keepers.append(self.tiles)
        shelf.capacity += kept + ahead

    def take(self, origin: Shape, start: Callable[[], LoadedTile]) -> LoadedTile:
        """The tile at `origin`, with one use for the caller to release."""
        tile = self.tiles.get(origin)
        if tile is None:
            tile = self.shelf.find(origin)
            if len(self.tiles) == self.limit:
                self.tiles.popitem(last=False)[1].release()
            if tile is None:
                tile = start()
                self.shelf.taken += 1
            tile.users += 1
            self.tiles[origin] = tile
        self.tiles.move_to_end(origin)
        tile.users += 1
        return tile


@dataclass
class _Feed:
    load: Load
    node: Node
    shape: Shape
    strides: Shape
    device: _Keeper
    # None where the device computes in host memory.
    host: _Keeper | None

    def origin(self, at: Shape) -> Shape:
        return tuple(
            0 if x is None else at[x] * n for x, n in zip(self.load.labels, self.strides, strict=True)
        )


class Prefetcher:
    def __init__(
        self, stage: Stage, device: Any, separate: bool, submit: Callable[[Node, Shape], Submit]
    ) -> None:
        """`submit` says how to run the reads of a node's tiles: in a thread, or at once."""
        self._device, self._submit = device, submit
        self._buffers: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        tiling, shelves = stage.tiling, dict[tuple, _Shelf]()
        keeps = iter(zip(tiling.kept, tiling.host_kept, strict=True))
        self._feeds: list[list[_Feed]] = []
        for phase in stage.program.phases:
            feeds: dict[tuple, _Feed] = {}
            self._feeds.append([])
            for load in phase.loads:
                shape, limits = load.tile_shape(tiling.tile), next(keeps)
                looped = tuple(x if x is not None and stage.counts[x] > 1 else None for x in load.labels)
                if (key := (load.input, shape, looped, load.windows)) not in feeds:
                    ahead = tiling.depth * any(x is not None for x in looped)
                    keepers = [
                        _Keeper(shelves.setdefault((load.input, shape, tier), _Shelf()), limit, ahead)
                        for tier, limit in enumerate(limits[: 1 + separate])
                    ]
                    host = keepers[1] if separate else None
                    strides = load.strides(tiling.tile)
                    feeds[key] = _Feed(load, stage.inputs[load.input], shape, strides, keepers[0], host)
                self._feeds[-1].append(feeds[key])

    def close(self) -> None:
        """Free the tiles now. They and their shelves refer to each other, and would await the collector."""
        for feed in (feed for feeds in self._feeds for feed in feeds):
            for keeper in filter(None, (feed.device, feed.host)):
                keeper.tiles.clear()
                keeper.shelf.free.clear()

    def await_buffers(self) -> None:
        """After `close`, wait until JAX has given back the buffers that the last kernels borrowed.

        It does so a moment after a kernel has finished, and only when Python next collects garbage, of any
        generation. The next stage's buffers would otherwise come on top of these.
        """
        gc.collect(0)
        for pause in _PAUSES:
            if not self._buffers:
                return
            time.sleep(pause)
            gc.collect(0)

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
            for keeper in (feed.device, feed.host):
                if keeper is None or keeper.shelf.find(origin):
                    break
                wanted.setdefault(keeper.shelf, set()).add(origin)
        return all(shelf.taken + len(origins) <= shelf.capacity for shelf, origins in wanted.items())

    def request(self, step: Step) -> tuple[list[Future], list[LoadedTile]]:
        """The step's tiles on the device, and the entries to release once its kernel has finished."""
        in_use: list[LoadedTile] = []
        futures = [self._tile(feed, feed.origin(step.at), in_use) for feed in self._feeds[step.phase]]
        return futures, in_use

    def _tile(self, feed: _Feed, origin: Shape, in_use: list[LoadedTile]) -> Future:
        def read(keeper: _Keeper) -> LoadedTile:
            free, submit = keeper.shelf.free, self._submit(feed.node, feed.shape)
            buffer = free.pop() if free else new_buffer(feed.shape, feed.node.dtype)
            self._buffers[id(buffer)] = buffer
            return LoadedTile(keeper.shelf, submit(self._read, feed, origin, buffer), buffer)

        def transfer() -> LoadedTile:
            host = feed.host
            assert host
            in_use.append(host.take(origin, lambda: read(host)))
            return LoadedTile(
                feed.device.shelf,
                self._submit(feed.node, feed.shape)(self._transfer, in_use[-1].future),
                None,
            )

        tile = feed.device.take(origin, transfer if feed.host else lambda: read(feed.device))
        in_use.append(tile)
        return tile.future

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
            # The host buffer is about to be reused.
            return own_copy(read.result(), self._device)
