"""How much more memory this process may take, under the limits of the machine, a container or a batch job."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: the files that hold a limit, and the entries of `memory.stat` that count
# against it. The usage files would also count the page cache, which gives way on demand.
_CGROUP_V2 = ("memory.max", "memory.high"), ("anon", "shmem")
_CGROUP_V1 = ("memory.limit_in_bytes",), ("total_rss", "total_shmem")
# For each resource limit, what psutil calls the use that counts against it.
_RLIMITS = {"RLIMIT_RSS": "rss", "RLIMIT_AS": "vms", "RLIMIT_DATA": "data"}
# A process can be past these and live: the kernel ignores the first, and only slows it at the second.
_SOFT_LIMITS = ("RLIMIT_RSS", "memory.high")
# Slurm's amounts, each with the variables that may say how many of it the job has here, best first.
_SLURM = {
    "SLURM_MEM_PER_NODE": (),
    # Several tasks may share the node, and each should keep to its own share.
    "SLURM_MEM_PER_CPU": ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"),
    "SLURM_MEM_PER_GPU": ("SLURM_GPUS_ON_NODE",),
}


def available_memory() -> int:
    """What the machine has free, or less where a container, a batch job or `ulimit` sets a limit."""
    amounts = [*_machine_headroom(), *_cgroup_headroom(), *_rlimit_headroom(), *_slurm_headroom()]
    if not amounts:
        raise OSError('This system does not say how much memory is free. Pass a budget, as in memory="4GB".')
    return min(amounts)


def _headroom(limit: int, used: int, *, soft: bool) -> int:
    # A process that is past a soft limit keeps a part of it, or it could not run even the smallest job.
    return max(limit - used, limit // 8 if soft else 0, 2)


def _own_use(kind: str = "rss") -> int:
    """0 where the system does not say."""
    with suppress(OSError, psutil.Error):
        return getattr(psutil.Process().memory_info(), kind, 0)
    return 0


def _machine_headroom() -> Iterator[int]:
    try:
        yield psutil.virtual_memory().available
    except OSError:
        # psutil reads /proc, which a sandbox may lack. This figure leaves out the page cache, so is lower.
        with suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_headroom(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    for line in _text(own).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, (limit_files, used_keys) = (root / "memory", _CGROUP_V1) if controllers else (root, _CGROUP_V2)
        # The limit of every group above ours binds too.
        relative = Path(group.lstrip("/"))
        for folder in (base / part for part in (relative, *relative.parents)):
            limits = {name: int(text) for name in limit_files if (text := _text(folder / name)).isdigit()}
            if not limits:
                continue
            counts = {k: int(n) for k, n in re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat"))}
            # Version 1 also gives the least limit of the groups above, which a container cannot see.
            if inherited := counts.get("hierarchical_memory_limit"):
                limits["inherited"] = inherited
            used = sum(counts.get(key, 0) for key in used_keys) or _own_use()
            yield from (_headroom(limit, used, soft=name in _SOFT_LIMITS) for name, limit in limits.items())


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def _rlimit_headroom() -> Iterator[int]:
    try:
        import resource
    except ImportError:
        return
    for name, kind in _RLIMITS.items():
        with suppress(AttributeError, ValueError, OSError):
            limit = resource.getrlimit(getattr(resource, name))[0]
            if limit > 0 and limit != resource.RLIM_INFINITY:
                yield _headroom(limit, _own_use(kind), soft=name in _SOFT_LIMITS)


def _slurm_headroom() -> Iterator[int]:
    """Without cgroups, Slurm looks at a job's memory now and then, and kills it if it has too much."""
    for name, count_names in _SLURM.items():
        # In MiB unless it has a unit. 0 asks for all of the node.
        amount = re.fullmatch(r"(\d+)([KMGT]?)B?", os.environ.get(name, "").strip().upper())
        if amount and (each := int(amount[1]) * 1024 ** ("KMGT".index(amount[2] or "M") + 1)):
            # A count may be a list for several nodes, such as "16(x2),8". The first is the batch script's.
            counts = (re.match(r"[1-9]\d*", os.environ.get(variable, "")) for variable in count_names)
            count = next((int(found[0]) for found in counts if found), 1)
            yield _headroom(each * count, _own_use(), soft=True)
