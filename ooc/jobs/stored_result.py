"""What a job writes to a store, and in which layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.io.limits import MAX_AXES
from ooc.blocks.transactions.targets import Target
from ooc.graph import Node
from ooc.scheduler.plan import Output


@dataclass(frozen=True)
class StoredResult:
    """An array to write: a whole target, or the `member` of a group."""

    node: Node
    target: Target
    member: str | None = None
    chunks: Shape | None = None
    shards: Shape | None = None
    compressor: Mapping[str, Any] | None = None
    dimension_names: tuple[str | None, ...] | None = None

    def __post_init__(self) -> None:
        if self.node.ndim > MAX_AXES:
            raise ValueError(
                f"The result for {self.target.name!r} has {self.node.ndim} axes, and a stored array has at "
                f"most {MAX_AXES}. Reshape it first."
            )

    def output(self) -> Output:
        if self.target.kind in ("npy", "safetensors"):
            return Output(kind="flat")
        return Output(kind="chunks", chunk=self.shards or self.chunks, compressed=self.compressor is not None)

    def encoding(self, planned_chunk: Shape | None) -> Encoding:
        chunks = tuple(max(int(side), 1) for side in self.chunks or planned_chunk or self.node.shape)
        return Encoding(
            self.node.shape,
            self.node.dtype,
            chunks,
            self.shards,
            self.compressor,
            dimension_names=self.dimension_names,
        )
