"""How one stage is cut into tiles, panels and tasks, and what that costs."""

from dataclasses import dataclass

from ooc.blocks.boxes import Shape


@dataclass(frozen=True)
class Tiling:
    tile: Shape
    # In tiles, for each label.
    panel: Shape
    # The labels with loops, outermost first. The parallel ones come first, and their panels are the tasks.
    order: tuple[int, ...]
    # How many parts each of those panels is split into, along the next label.
    parts: int
    # For each load, phase by phase: how many tiles are held on the device, and how many on the host.
    held: tuple[int, ...]
    host_held: tuple[int, ...]
    # How many more tiles of each load are read ahead, and of each result written behind.
    depth: int
    readers: int
    writers: int
    tasks: int
    seconds: float
    memory: int
    device_memory: int
    # For each load: how often it is read, and the time and stored bytes of all that.
    load_passes: tuple[float, ...]
    load_seconds: tuple[float, ...]
    load_bytes: tuple[int, ...]
    device_bytes: int
