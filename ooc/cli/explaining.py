"""`--explain`: the plan for a given target and layout, where `ooc.explain` assumes the default ones."""

from typing import Any

from ooc.array import Array
from ooc.blocks.formats.zarr.compressors import codec_metadata
from ooc.blocks.formats.zarr.encoding import checked_grid
from ooc.cli.printing import Facts
from ooc.jobs.store import suffix_of
from ooc.options import resolve
from ooc.scheduler.executors.choice import machine_for
from ooc.scheduler.plan import Output
from ooc.scheduler.planning.planner import make_plan


def explain(x: Array, path: str, *, chunks: Any, shards: Any, compressor: str | None) -> Facts:
    compressed = codec_metadata(compressor, x.dtype) is not None
    chunks, shards = checked_grid(x.shape, x.dtype, chunks, shards, compressed)
    output = Output("flat") if suffix_of(path) == ".npy" else Output("chunks", shards or chunks, compressed)
    plan = make_plan([x._node], [output], machine_for(resolve({})), resumable=True)
    return {
        "stages": len(plan.stages),
        "bytes_read": plan.bytes_read,
        "bytes_written": plan.bytes_written,
        "peak_memory": plan.peak_memory,
        "budget": plan.budget,
        "plan": str(plan),
    }
