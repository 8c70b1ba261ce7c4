"""Plan a job again, with smaller tiles, when its device runs out of memory."""

from __future__ import annotations

import gc
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ooc.errors import MemoryBudgetError
from ooc.options import Options
from ooc.scheduler.plan import Plan
from ooc.units import format_bytes

logger = logging.getLogger("ooc")

T = TypeVar("T")

_MOST_RETRIES = 6
# XLA's own status, and those of the CUDA libraries, which allocate for themselves.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED")


class _DeviceFullError(Exception):
    def __init__(self, planned: int, message: str) -> None:
        super().__init__(message)
        self.planned = planned


@contextmanager
def watching_device(plan: Plan) -> Iterator[None]:
    """Within `replanning`, around the run of `plan`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # XLA's status is only in the text, and JAX raises it under either type.
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        planned = plan.peak_device_memory or max(stage.tiling.memory for stage in plan.stages)
        raise _DeviceFullError(planned, str(error).splitlines()[0]) from error


def replanning(job: Callable[[Options], T], options: Options) -> T:
    """The result of `job`, which plans and runs, with half as much device memory after each failure."""
    failure, retries = None, 0
    while True:
        try:
            return job(options)
        except _DeviceFullError as error:
            # The error itself is not kept: its traceback holds the device's buffers.
            failure, planned = str(error), error.planned
        except MemoryBudgetError as error:
            if failure is None:
                raise
            raise _gave_up(planned, failure) from error
        if (retries := retries + 1) > _MOST_RETRIES:
            raise _gave_up(planned, failure)
        # A failed future and its traceback refer to each other, and hold tiles on the device.
        gc.collect()
        options = replace(options, device_memory=max(planned // 2, 1))
        logger.warning(
            "The device ran out of memory with a plan for %s. Planning again with smaller tiles, for "
            'device_memory="%s". (%s)',
            format_bytes(planned),
            format_bytes(planned // 2),
            failure,
        )


def _gave_up(planned: int, failure: str) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"The device ran out of memory, even with a plan for only {format_bytes(planned)} ({failure}). "
        'Free what else it holds, or pass device="cpu".'
    )
