"""Keep the plans of recent jobs, so that the same expression on like arrays is not planned again.

A model's forward pass or a solver's step is the same graph at each call, with other sources. A plan depends
on their shapes, types and layouts, and not on their values. So it is kept with a stand-in for each source,
which also means that it keeps no array alive.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from ooc import graph
from ooc.graph import Gather, Node, Source
from ooc.scheduler.plan import Plan
from ooc.scheduler.reading.spacing import known_spacing
from ooc.scheduler.stage import StandIn

# A stage's plan takes some 20 kB. A loop of jobs has a few kinds, and a model a few hundred stages.
_MOST_PLANS, _MOST_STAGES = 32, 1024

_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_lock = threading.Lock()


def replayed(nodes: Sequence[Node], settings: Hashable, plan_afresh: Callable[[], Plan]) -> Plan:
    """`plan_afresh()`, or an earlier plan of the same structure and `settings` with these nodes' sources."""
    walked = graph.walk(nodes)
    sources = [node for node in walked if isinstance(node, Source)]
    packings = [x.reader.packing and x.reader.packing.values for x in sources]
    # A stage reads the bytes of a packed source, not the source itself.
    sources += [graph.as_stored(x.reader.packing.raw) for x in sources if x.reader.packing]
    spacings = [known_spacing(node.operands[1]) for node in walked if isinstance(node, Gather)]
    key = graph.structure_digest(nodes), *(x.reader.layout for x in sources), *packings, *spacings, settings
    stand_ins: dict[Node, Node] = {
        x: graph.as_stored(StandIn(f"source {i}", x.shape, x.dtype, x.reader.layout))
        for i, x in enumerate(sources)
    }
    with _lock:
        if earlier := _plans.get(key):
            _plans.move_to_end(key)
    if earlier:
        return _with_sources(earlier, {stand_in: x for x, stand_in in stand_ins.items()})
    plan = plan_afresh()
    kept = _with_sources(plan, stand_ins)
    with _lock:
        _plans[key] = kept
        while len(_plans) > _MOST_PLANS or sum(len(plan.stages) for plan in _plans.values()) > _MOST_STAGES:
            _plans.popitem(last=False)
    return plan


def _with_sources(plan: Plan, sources: Mapping[Node, Node]) -> Plan:
    stages = (replace(stage, inputs=tuple(graph.substitute(stage.inputs, sources))) for stage in plan.stages)
    return replace(plan, stages=tuple(stages))
