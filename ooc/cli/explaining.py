"""`--explain`: the plan for a given target and layout, where `ooc.explain` assumes the default ones."""

from typing import Any

from ooc.array import Array
from ooc.blocks.writers.compressors import codec_metadata
from ooc.blocks.writers.encoding import checked_grid
from ooc.cli.printing import Facts
from ooc.options import resolve
from ooc.scheduler.plan import Output
from ooc.scheduler.planner import make_plan
from ooc.storing import suffix_of


def explain(x: Array, path: str, *, chunks: Any, shards: Any, compressor: str | None) -> Facts:
    compressed = codec_metadata(compressor, x.dtype) is not None
    chunks, shards = checked_grid(x.shape, x.dtype, chunks, shards, compressed)
    output = Output("flat") if suffix_of(path) == ".npy" else Output("chunks", shards or chunks, compressed)
    plan = make_plan([x._node], [output], resolve({}), resumable=True)
    return {
        "stages": len(plan.stages),
        "bytes_read": plan.bytes_read,
        "bytes_written": plan.bytes_written,
        "peak_memory": plan.peak_memory,
        "budget": plan.budget,
        "plan": str(plan),
    }
