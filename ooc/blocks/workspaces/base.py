"""Where a running job keeps its spills and its place."""

import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.io import durable
from ooc.blocks.sink import Sink


@dataclass(frozen=True)
class Checkpoint:
    """Every stage before `stage` is finished, and so are its first `tasks` tasks."""

    stage: int
    tasks: int
    # Small intermediate results and the states of unfinished folds. Names are safe as file names.
    arrays: dict[str, np.ndarray]


class Workspace(ABC):
    @abstractmethod
    def spill(self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape) -> Sink:
        """A place for an intermediate result. In a resumed job it keeps what was written under `name`."""

    @abstractmethod
    def drop(self, name: str) -> None:
        """Free a spill that nothing will read again, if it exists."""

    @abstractmethod
    def temporary_file(self) -> IO[bytes]:
        """An empty local file with no name, beside the spills. It is gone once closed, or after a kill."""

    def save(self, checkpoint: Checkpoint) -> None:
        """Record `checkpoint` durably. All that it covers has been synced. Only resumable plans call this."""
        raise NotImplementedError(f"{type(self).__name__} keeps no checkpoints.")


def temporary_file_in(folder: str) -> IO[bytes]:
    durable.make_folders(folder)
    return tempfile.TemporaryFile(dir=folder, buffering=0)
