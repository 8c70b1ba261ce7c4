"""The default budget is half of the least that any limit leaves."""

import os
import resource
from types import SimpleNamespace

import psutil
import pytest

import ooc
from ooc import memory_limits, options
from ooc.units import format_bytes, parse_bytes

MIB = 2**20
cgroup_headroom = memory_limits._cgroup_headroom


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """64 GiB free and no limit, for a process that has 256 MiB resident, 512 of data and 1024 mapped."""
    use = SimpleNamespace(rss=256 * MIB, data=512 * MIB, vms=1024 * MIB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: use)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=65536 * MIB))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(memory_limits, "_cgroup_headroom", lambda: ())
    monkeypatch.setattr(options, "_default_budget", options._default_budget.__wrapped__)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OOC_MEMORY"))]:
        monkeypatch.delenv(name)


def budget_in_mib():
    return ooc.explain(ooc.arange(3)).budget / MIB


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", 32768),
        ("MEM_PER_NODE=2304", 1024),
        ("MEM_PER_NODE=4G", 1920),
        ("MEM_PER_NODE=0", 32768),
        ("MEM_PER_NODE=lots", 32768),
        ("MEM_PER_NODE=999999", 32768),
        ("MEM_PER_NODE=128", 8),
        ("MEM_PER_CPU=1280", 512),
        ("MEM_PER_CPU=576 CPUS_ON_NODE=4", 1024),
        ("MEM_PER_CPU=576 JOB_CPUS_PER_NODE=4(x2),8", 1024),
        ("MEM_PER_CPU=576 CPUS_ON_NODE=16 CPUS_PER_TASK=4", 1024),
        ("MEM_PER_GPU=1152 GPUS_ON_NODE=2", 1024),
        ("MEM_PER_NODE=1280 MEM_PER_CPU=576 CPUS_ON_NODE=4", 512),
    ],
)
def test_slurm(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    assert budget_in_mib() == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("RLIMIT_RSS", 896), ("RLIMIT_DATA", 768), ("RLIMIT_AS", 512)]
)
def test_resource_limits(name, expected, monkeypatch):
    limits = {getattr(resource, name): 2048 * MIB}
    infinity = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, infinity), infinity))
    assert budget_in_mib() == expected


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/a/b", {"a/memory.max": 1000, "a/memory.stat": "anon 200\nfile 7"}, 800),
        ("0::/a", {"a/memory.max": "max", "a/memory.high": 900, "a/memory.stat": "anon 200\nshmem 50"}, 650),
        ("0::/a", {"a/memory.high": 800, "a/memory.stat": "anon 900"}, 100),
        ("0::/a", {"a/memory.high": 900, "a/memory.stat": "anon 1", "memory.max": 256 * MIB + 70}, 70),
        (
            "4:cpu,memory:/a",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.stat": "total_rss 200"},
            700,
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/memory.stat": "hierarchical_memory_limit 900\ntotal_rss 200",
            },
            700,
        ),
    ],
)
def test_cgroups(group, files, expected, tmp_path):
    for name, text in (files | {"own": f"3:pids:/other\n{group}"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(cgroup_headroom(tmp_path, tmp_path / "own")) == expected


def test_a_cgroup_bounds_the_budget(monkeypatch):
    monkeypatch.setattr(memory_limits, "_cgroup_headroom", lambda: (4096 * MIB, 1024 * MIB))
    assert budget_in_mib() == 512


@pytest.mark.parametrize("count", [1, 999, 4_030_000, 4 * 10**15, 4_030 * 10**15, 10**22])
def test_every_amount_that_an_error_advises_can_be_passed(count):
    assert parse_bytes(format_bytes(count), "memory") == pytest.approx(count)
