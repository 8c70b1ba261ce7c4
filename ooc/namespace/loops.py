"""The runner of a loop of jobs, for code that works on Arrays instead of nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ooc.array import Array
from ooc.jobs.runner import Runner
from ooc.jobs.shared_parts import shared_by_passes
from ooc.namespace.creation import asarray
from ooc.options import resolve
from ooc.scheduler.fusion.pushdown import push_down


class ArrayRunner(Runner):
    """It takes NumPy arrays too, so that one formula serves values on the host and values on disk."""

    def __init__(self, caller: str, options: Mapping[str, Any], *, margin: int = 1) -> None:
        super().__init__(caller, resolve(options), margin=margin)

    def compute(self, x: Array | np.ndarray) -> np.ndarray:
        return self.compute_nodes([x._node])[0] if isinstance(x, Array) else x

    def persist(self, x: Array | np.ndarray) -> Array:
        return self.persist_all([x])[0]

    def persist_all(self, xs: Sequence[Array | np.ndarray]) -> list[Array]:
        return [Array(node) for node in self.persist_nodes([asarray(x)._node for x in xs])]

    def settled(self, x: Array) -> Array:
        """See `for_passes`."""
        return Array(self.for_passes(x._node))


def settled_bytes(*xs: Array) -> int:
    """What `settled` persists for these arrays."""
    return sum(part.nbytes for x in xs for part in shared_by_passes(push_down([x._node])[0]))
