"""Run a loop whose step does not fit in memory, with one job for each step.

Every step but the first has the same graph, over sources of the same layouts, and the same budget. So it is
planned and compiled once, and the others replay that plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.blocks.memory import MemorySink
from ooc.blocks.sink import Sink
from ooc.bridge.loops.keeping import IN_MEMORY, ON_DISK, LoopRunner, in_memory, is_tiny, smallest, written
from ooc.bridge.loops.sequences import BufferedStack, StoredStack, ready_for_rows, rows
from ooc.graph import Node, Source
from ooc.jobs.deferred import bound, is_deferred, is_placeholder, placeholder, rebuilt
from ooc.scheduler.runtime.progress import Progress

# From the carry and one row of each input, to the next carry and one row of each output.
Step = Callable[[list[Node]], list[Node]]
# A template; or, for a body with effects, a function that lowers it again at each step.
Body = list[Node] | Step

# The shares of the free memory for the values that every step reads, and for one copy of the carry.
_CONSTANT_SHARE, _CARRY_SHARE = 3, 5
# An output's steps are gathered into chunks of about this size, unless one step is that large.
_CHUNK_BYTES = 2**20


def steps_of(
    runner: LoopRunner, bodies: Sequence[Body], constants: list[Node], like: list[Node]
) -> list[Step]:
    """The bodies as functions of their other arguments, which are `like` those.

    What is the same at every step is computed now, and kept in memory as far as it fits.
    """
    holes = [placeholder(i, x.shape, x.dtype) for i, x in enumerate(like)]
    templates = [[*constants, *holes] if callable(x) else bound(x, [*constants, *holes]) for x in bodies]
    roots = [x for template in templates for x in template]
    varying: dict[Node, None] = {}
    for node in graph.walk(roots):
        # An inner loop stays inside, since it might never end where the outer one takes no step.
        if is_placeholder(node) or is_deferred(node) or any(x in varying for x in node.operands):
            varying[node] = None
    fixed = [x for x in (*roots, *(x for node in varying for x in node.operands)) if x not in varying]
    settled = runner.settled(fixed, runner.share(_CONSTANT_SHARE), load=True)

    def step(body: Body, template: list[Node]) -> Step:
        if callable(body):
            return lambda arguments: body(bound(template, arguments))
        return functools.partial(bound, template)

    return [step(body, rebuilt(template, settled)) for body, template in zip(bodies, templates, strict=True)]


class _Carry:
    """Each of its values is always in memory or always on disk, so that one plan serves every step."""

    def __init__(self, runner: LoopRunner, values: list[Node]) -> None:
        self._runner = runner
        distinct = [placeholder(i, x.shape, x.dtype) for i, x in enumerate(values)]
        chosen = smallest(distinct, runner.share(_CARRY_SHARE))
        self._loaded = [x in chosen for x in distinct]
        self.memory = sum(x.nbytes for x in chosen)
        self.on_disk = sum(x.nbytes for x in values) - self.memory
        large = [x for x, loaded in zip(values, self._loaded, strict=True) if not loaded]
        values = rebuilt(values, runner.settled(large, 0))
        small = iter(runner.compute_nodes([x for x, on in zip(values, self._loaded, strict=True) if on]))
        self.values = [
            in_memory(next(small).copy()) if loaded else x
            for x, loaded in zip(values, self._loaded, strict=True)
        ]

    def advance(
        self, new: list[Node], others: Sequence[Node], stacks: Mapping[int, StoredStack], step: int = 0
    ) -> list[Sink]:
        """Compute the next values and `others` in one job. Those go to memory, unless they have a stack."""
        changed = [
            i
            for i, x in enumerate(new)
            if x.size and x not in self.values and (self._loaded[i] or not isinstance(x, Source))
        ]
        outputs = [stacks[i].output if i in stacks else IN_MEMORY for i in range(len(others))]
        outputs += [IN_MEMORY if self._loaded[i] else ON_DISK for i in changed]

        def own_sink(position: int, chunk: Shape | None) -> Sink | None:
            return stacks[position].sink(step, chunk) if position in stacks else None

        sinks = self._runner.write([*others, *(new[i] for i in changed)], outputs, own_sink)
        computed = dict(zip(changed, map(written, sinks[len(others) :]), strict=True))
        self.values = [computed.get(i, x) for i, x in enumerate(new)]
        return sinks[: len(others)]


def run_while(
    runner: LoopRunner, goes_on: Callable[[list[Node]], Node], body: Step, initial: list[Node]
) -> list[Node]:
    carry = _Carry(runner, initial)
    runner.require_disk(2 * carry.on_disk, "two copies of its carry")

    def step() -> bool:
        # The job that makes a carry also tests it, which saves a pass.
        (test,) = carry.advance(new := body(carry.values), [goes_on(new)], {})
        assert isinstance(test, MemorySink)
        return bool(test.array)

    with runner.holding(carry.memory):
        (going,) = runner.compute_nodes([goes_on(carry.values)])
        if runner.rehearsal:
            with runner.repeating(0):
                step()
            with runner.repeating(None):
                step()
        else:
            while going:
                going = step()
    return carry.values


def run_scan(
    runner: LoopRunner,
    body: Step,
    initial: list[Node],
    xs: list[Node],
    steps: range,
    outputs: Mapping[int, Node],
) -> dict[int, Node]:
    """The last carry, and the `outputs`, by their positions among the body's results."""
    carry = _Carry(runner, initial)
    xs = ready_for_rows(runner, rebuilt(xs, runner.settled(xs, runner.share(8), load=True)), 1)
    stacks = _stacks(runner, outputs)
    stored = {i: stack for i, stack in enumerate(stacks) if isinstance(stack, StoredStack)}
    buffered = {i: stack for i, stack in enumerate(stacks) if isinstance(stack, BufferedStack)}
    stacked_bytes = sum(x.nbytes for x in outputs.values())
    runner.require_disk(2 * carry.on_disk + stacked_bytes, "its carry and its stacked outputs")
    moved = len(steps) * carry.on_disk + sum(x.nbytes for x in xs) + stacked_bytes
    with runner.holding(carry.memory + sum(stack.memory for stack in stacks)):
        for step in paced(runner, steps, moved):
            own = [graph.reshape(x, x.shape[1:]) for x in rows(xs, range(step, step + 1))]
            results = body([*carry.values, *own])
            sinks = carry.advance(results[: len(initial)], [results[i] for i in outputs], stored, step)
            for i, stack in buffered.items():
                sink = sinks[i]
                assert isinstance(sink, MemorySink)
                if not runner.rehearsal:
                    stack.add(step, sink.array[None])
                runner.note(None, bytes_written=sink.array.nbytes * stack.stored)
    return dict(enumerate(carry.values)) | {i: x.finished() for i, x in zip(outputs, stacks, strict=True)}


def _stacks(runner: LoopRunner, outputs: Mapping[int, Node]) -> list[BufferedStack | StoredStack]:
    resident = smallest(outputs.values(), min(runner.room, runner.share(8)))
    chunk_bytes = min(_CHUNK_BYTES, runner.share(8) // max(len(outputs), 1))

    def stack(x: Node) -> BufferedStack | StoredStack:
        if x in resident:
            return BufferedStack(runner, x, None)
        if (each := x.nbytes // x.shape[0]) > chunk_bytes and not is_tiny(each):
            return StoredStack(runner, x)
        return BufferedStack(runner, x, min(max(chunk_bytes // each, 1), x.shape[0]))

    return [stack(x) for x in outputs.values()]


def paced(runner: LoopRunner, steps: range, nbytes: int) -> Iterator[int]:
    """`steps`, with a progress bar. A rehearsal takes the first, and the second for all that follow."""
    if runner.rehearsal:
        yield steps[0]
        with runner.repeating(len(steps) - 1):
            yield from steps[1:2]
        return
    with closing(Progress(nbytes, runner.options.progress)) as progress:
        for done, step in enumerate(steps):
            progress.reached(done / len(steps))
            yield step
        progress.reached(1)
