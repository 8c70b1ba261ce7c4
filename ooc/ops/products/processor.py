"""Which instructions this machine's processor has."""

import functools
from pathlib import Path


@functools.cache
def flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def multiplies_bfloat16() -> bool:
    return bool(flags() & {"avx512_bf16", "amx_bf16", "bf16"})


def multiplies_int8() -> bool:
    return bool(flags() & {"avx512_vnni", "avx_vnni", "asimddp"})
