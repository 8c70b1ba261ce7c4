"""The target that is one safetensors file, whose tensors are written side by side."""

import os
from collections.abc import Mapping
from typing import Any

from ooc.blocks.formats.flat_sink import prepare_file
from ooc.blocks.formats.safetensors_sink import TensorLayout, TensorSink
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.io.ledger import LocalSink
from ooc.blocks.io.remote import is_url
from ooc.blocks.transactions.targets import LocalTarget
from ooc.errors import CorruptDataError


class TensorTarget(LocalTarget):
    def __init__(self, name: str, layout: TensorLayout, overwrite: bool) -> None:
        if is_url(name):
            raise ValueError(
                f"{name!r} is a safetensors file at a URL. Only Zarr can be written there: save to a local "
                "path and upload the file, or save to a .zarr URL."
            )
        super().__init__(name, "safetensors", overwrite)
        self._layout = layout
        self._labels = {member: str(number) for number, member in enumerate(layout.offsets)}

    def begin(self) -> None:
        super().begin()
        prepare_file(self.staged, self._layout.header, self._layout.size)

    def sink(self, encoding: Encoding, member: str | None = None) -> LocalSink:
        assert member is not None
        offset, label = self._layout.offsets[member], self._labels[member]
        self.sinks[member] = TensorSink(self.staged, offset, encoding.shape, encoding.dtype, self.side, label)
        return self.sinks[member]

    def reattach(self, progress: Mapping[str, Any]) -> None:
        super().reattach(progress)
        with open(self.staged, "rb") as file:
            if file.read(len(self._layout.header)) != self._layout.header:
                raise CorruptDataError(f"the unfinished result for {self.name!r} has another header")
        if os.path.getsize(self.staged) != self._layout.size:
            raise CorruptDataError(f"the unfinished result for {self.name!r} is truncated")
