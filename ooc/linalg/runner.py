"""Run the jobs of one solver so that they, and what it holds between them, stay within one budget."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

import ooc
from ooc import graph
from ooc.array import Array
from ooc.blocks.memory import MemoryReader
from ooc.errors import MemoryBudgetError
from ooc.jobs import compute as jobs
from ooc.kernel import Fold
from ooc.linalg.operands import Block
from ooc.options import resolve
from ooc.scheduler.fusion.pushdown import push_down
from ooc.units import format_bytes, parse_bytes

# Wider panels make products no faster, and leave more of the work to slower routines.
_WIDEST_PANEL = 2048
# A sum of this many terms takes longer to repeat than to read.
_COSTLY_TERMS = 1024


class Runner:
    def __init__(self, caller: str, options: Mapping[str, Any]) -> None:
        self.caller = caller
        self._options = resolve(options)
        self.budget = self._options.budget
        self._reserved = 0
        self._in_memory: weakref.WeakSet[MemoryReader] = weakref.WeakSet()

    @property
    def free(self) -> int:
        return self.budget - self._reserved - sum(reader.array.nbytes for reader in self._in_memory)

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Keep `nbytes` from the jobs, for arrays that the solver has on the host."""
        self._reserved += nbytes
        try:
            yield
        finally:
            self._reserved -= nbytes

    def require(self, nbytes: int, cause: str, remedy: str = "") -> None:
        if nbytes > self.budget:
            raise self._refusal(cause, nbytes, remedy)

    def panel_width(self, dtype: np.dtype, squares: int) -> int:
        """The side, a power of two, at which that many square blocks fit."""
        side = math.isqrt(self.budget // (squares * dtype.itemsize))
        return min(1 << max(side.bit_length() - 1, 0), _WIDEST_PANEL)

    def compute(self, x: Block) -> np.ndarray:
        return self._run(jobs.compute, [x])[0] if isinstance(x, Array) else x

    def persist(self, x: Block) -> Array:
        return self.persist_all([x])[0]

    def persist_all(self, xs: Sequence[Block]) -> list[Array]:
        nodes = self._run(jobs.persist, [ooc.asarray(x) for x in xs])
        self._in_memory.update(x for x in graph.readers(nodes) if isinstance(x, MemoryReader))
        return [Array(node) for node in nodes]

    def settled(self, a: Array) -> Array:
        """`a`, with the reductions and long products in its expression computed once, for many passes."""
        folds: dict[graph.Node, None] = {}

        def operands(node: graph.Node) -> Sequence[graph.Node]:
            if isinstance(node, graph.Apply) and (isinstance(node.kernel, Fold) or node.whole):
                shrinks = node.size <= sum(graph.unview(x)[0].size for x in node.operands)
                if shrinks or math.prod(node.sizes[node.ndim :]) >= _COSTLY_TERMS:
                    folds[node] = None
            return () if node in folds else node.operands

        # A slice of a product should cost only its own part.
        roots = push_down([a._node])
        graph.walk(roots, operands)
        if not folds:
            return a
        values = [x._node for x in self.persist_all([Array(node) for node in folds])]
        return Array(graph.substitute(roots, dict(zip(folds, values, strict=True)))[0])

    def _run(self, job: Callable[..., list], xs: Sequence[Array]) -> list:
        # Rounded down to four binary digits, so that successive steps get the same tiles and kernels.
        memory = max(self.free, 1)
        dropped = max(memory.bit_length() - 4, 0)
        memory = memory >> dropped << dropped
        try:
            return job([x._node for x in xs], replace(self._options, memory=memory))
        except MemoryBudgetError as error:
            found = re.search(r': (.*)\. Pass memory="(.*?)" or more', str(error))
            if found is None:
                raise
            # Solvers leave their jobs at least a third of the budget.
            enough = max(3 * parse_bytes(found[2], "memory"), 2 * self.budget)
            raise self._refusal(f"in one of its steps {found[1]}", enough) from None

    def _refusal(self, cause: str, enough: int, remedy: str = "") -> MemoryBudgetError:
        return MemoryBudgetError(
            f'{self.caller} does not fit in memory="{format_bytes(self.budget)}": {cause}. '
            f'Pass memory="{format_bytes(enough * 1.01 + 1)}" or more{remedy}.'
        )


def spans(length: int, width: int) -> list[tuple[int, int]]:
    return [(start, min(start + width, length)) for start in range(0, length, width)]
