"""The threads and buffers that serve all the stages of a job on one device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from ooc import forks
from ooc.cache import HeldTiles
from ooc.scheduler.machine import Machine
from ooc.scheduler.runtime.buffers import BufferPool


class Workshop:
    """Threads start when they first have work. Use it from one thread, and close it."""

    def __init__(
        self, device: Any, machine: Machine, cached: Mapping[Hashable, HeldTiles] | None = None
    ) -> None:
        forks.require_own_runtime()
        self.device, self.machine, self.cached = device, machine, cached or {}
        self.buffers = BufferPool()
        # The kernels that have been handed to a thread, and that no stage has taken yet.
        self.compiling: dict[Hashable, Future] = {}
        self._threads: dict[tuple[str, int], ThreadPoolExecutor] = {}

    def threads(self, role: str, count: int) -> ThreadPoolExecutor:
        """A plan allows for the workspaces of so many threads, so each number has threads of its own."""
        if (role, count) not in self._threads:
            self._threads[role, count] = ThreadPoolExecutor(count, f"ooc-{role}")
        return self._threads[role, count]

    def close(self) -> None:
        """Give up the work that has not begun, and wait for the rest."""
        with ExitStack() as cleanup:
            # Each of these runs even if Ctrl-C interrupts another.
            cleanup.callback(self.buffers.shrink, 0)
            cleanup.callback(self.compiling.clear)
            for threads in self._threads.values():
                cleanup.callback(threads.shutdown)
            for threads in self._threads.values():
                cleanup.callback(threads.shutdown, wait=False, cancel_futures=True)
