"""What the planner assumes about the hardware. Only the ratios of these figures matter."""

from dataclasses import dataclass

READ_SECONDS_PER_BYTE = 1e-9
WRITE_SECONDS_PER_BYTE = 2e-9
# The disk may be slower than that, so between plans of about equal time the one that reads less wins.
REREAD_SECONDS_PER_BYTE = 4e-10
COPY_SECONDS_PER_BYTE = 1.5e-10
TRANSFER_SECONDS_PER_BYTE = 1e-10
# Opening a chunk, creating one, and one more system call within it.
CHUNK_READ_SECONDS = 1e-4
CHUNK_WRITE_SECONDS = 3e-4
RUN_SECONDS = 6e-6
# The Python work around one call of a kernel.
STEP_SECONDS = 2e-4
# Larger tiles fall out of the processor's caches.
LARGEST_CPU_TILE = 16 * 2**20
# The C allocator maps larger temporaries afresh on each call, and faulting them in is slow.
LARGEST_REUSED_BLOCK = 30 * 2**20
FAULT_SECONDS_PER_BYTE = 5e-10
ACCELERATOR_SPEEDUP = 100
REMOTE_REQUESTS = 16


@dataclass(frozen=True)
class Machine:
    """What a job runs on. A worker is one device, here or in a cluster."""

    memory: int
    # None where the device computes in host memory.
    device_memory: int | None = None
    platform: str = "cpu"
    precision: str = "highest"
    workers: int = 1
    # Whether the workers are in this process, and so divide `memory`. In a cluster each has all of it.
    local: bool = True

    @property
    def parallel(self) -> bool:
        """Whether tasks run apart, so that none can rely on what another left in memory."""
        return self.workers > 1 or not self.local

    @property
    def sharers(self) -> int:
        return self.workers if self.local else 1
