"""What the benchmark needs to know about a job."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

# A tool gets the job's folder and does what is not timed, such as imports. It returns the work to time,
# which returns a function that gives the numbers to check, or None if the tool makes no answer.
# If the work has an attribute `reset`, that is called before each repeat, outside the time.
Tool = Callable[[Path], Callable[[], Callable[[], np.ndarray] | None]]


@dataclass(frozen=True)
class Group:
    """Jobs that one name selects, with targets for ooc's speed against one peer over all of them."""

    name: str
    peer: str
    # For the geometric means of the first and the repeated runs, and for the worst repeated run.
    first: float
    repeated: float
    least_repeated: float


@dataclass(frozen=True)
class Passes:
    """A target for how often ooc reads an input of that size, in a repeated run."""

    most: float
    input_bytes: int


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    # Writes the inputs. Returns the right answer, or None if the first peer's is the one to match.
    prepare: Callable[[Path], np.ndarray | None]
    # ooc's comes first.
    tools: Mapping[str, Tool]
    # For each peer, how many times as fast as it ooc should be.
    targets: Mapping[str, float] = field(default_factory=dict)
    # The error allowed, as a share of the answer's typical size.
    tolerance: float = 1e-3
    # Jobs with one folder share their inputs.
    folder: str | None = None
    # The job whose speed the target against NumPy is a share of.
    baseline: str | None = None
    # False where reading the same files again from the page cache is part of the job.
    evict_throughout: bool = True
    # True where the job's files stay in the page cache, as they do for a program that is run again and again.
    warm: bool = False
    # How often the work is timed again in the same process. The last answer is checked, as the first is.
    repeats: int = 0
    # As `targets`, for the median of the repeats.
    repeat_targets: Mapping[str, float] = field(default_factory=dict)
    group: Group | None = None
    passes: Passes | None = None


def import_ooc():
    """ooc loads its parts on first use, and imports are not timed."""
    for part in (
        "namespace.products",
        "namespace.reductions",
        "namespace.running",
        "jobs.store",
        "linalg",
        "blocks.formats.zarr.reader",
    ):
        importlib.import_module(f"ooc.{part}")
    return importlib.import_module("ooc")
