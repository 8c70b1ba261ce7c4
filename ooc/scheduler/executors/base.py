"""What a job asks of an executor, and what the executor tells it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

from ooc.blocks.reader import Reader
from ooc.blocks.sink import Sink
from ooc.blocks.workspaces.base import Workspace
from ooc.cache import HeldTiles
from ooc.graph import Node
from ooc.scheduler.machine import Machine
from ooc.scheduler.plan import Plan
from ooc.scheduler.runtime.stream import Clock, Partial
from ooc.scheduler.stage import Stage


class Observer(Protocol):
    """What an executor tells the job about a stage, from the thread that called it."""

    clock: Clock

    def earlier_value(self, slot: int) -> Node | None:
        """The value in `slot`, if a stage before the running one made it. Its writes may be pending."""

    def advanced(self, steps: float = 1) -> None:
        """That many more steps of the first phase have run."""

    def finished(self, tasks: int, partial: Callable[[], Partial], writes: Sequence[Future] = ()) -> None:
        """The first `tasks` tasks are done once `writes` are; `partial` gives the states that they leave."""


class Executor(ABC):
    @abstractmethod
    def machine(self) -> Machine: ...

    def prepare(  # noqa: B027
        self, sources: Sequence[Reader], sinks: Sequence[Sink], spills: Workspace | None
    ) -> None:
        """Raise, before any work, if a worker cannot reach the job's data."""

    def foresee(  # noqa: B027
        self, plan: Plan, first: int, observer: Observer, cached: Mapping[Hashable, HeldTiles]
    ) -> None:
        """The stages of `plan` from `first` on are about to be run, in their order."""

    @abstractmethod
    def run(
        self,
        stage: Stage,
        sinks: Sequence[Sink],
        machine: Machine,
        skip: int,
        partial: Partial,
        observer: Observer,
    ) -> None:
        """Run the tasks of a bound stage after the first `skip`, which left `partial`.

        If it fails, nothing writes to `sinks` afterwards. Otherwise only `pending_writes` do, until `close`.
        """

    def pending_writes(self) -> list[Future]:
        """Those of the stages that have run."""
        return []

    def await_writes(self, slots: Collection[int]) -> None:  # noqa: B027
        """Wait until these of the plan's values are complete."""

    def close(self) -> None:  # noqa: B027
        pass
