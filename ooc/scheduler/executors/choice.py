"""Pick the executor that a job's options ask for."""

from ooc.options import Options
from ooc.scheduler.executors.base import Executor
from ooc.scheduler.executors.cluster import Cluster
from ooc.scheduler.executors.local import OneDevice, SeveralDevices
from ooc.scheduler.machine import Machine
from ooc.scheduler.runtime.devices import find_devices


def executor_for(options: Options) -> Executor:
    """An executor for one job, which the caller closes."""
    if options.executor is not None:
        return Cluster(options)
    devices = find_devices(options.device)
    return OneDevice(devices[0], options) if len(devices) == 1 else SeveralDevices(devices, options)


def machine_for(options: Options) -> Machine:
    executor = executor_for(options)
    try:
        return executor.machine()
    finally:
        executor.close()
