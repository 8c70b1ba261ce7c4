"""The options of a job, and where their defaults come from."""

import functools
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from ooc.cache import Cache
from ooc.memory_limits import available_memory
from ooc.units import parse_bytes

_configured: ContextVar[Mapping[str, Any]] = ContextVar("ooc_config", default=MappingProxyType({}))
# Asking the system takes longer than a small job, so an answer serves for this long.
_BUDGET_SECONDS = 0.1
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


@dataclass(frozen=True)
class Options:
    """Checked options. `None` leaves the choice to the executor."""

    memory: int | None = None
    device: str | tuple[str, ...] | None = None
    device_memory: int | None = None
    executor: Any = None
    scratch: str | None = None
    progress: bool | None = None
    precision: str = "highest"
    storage_options: Mapping[str, Any] | None = None
    cache: Cache | None = None

    @property
    def budget(self) -> int:
        """`memory`, or else half of what this process could take now."""
        return self.memory or _default_budget(int(time.monotonic() / _BUDGET_SECONDS))


@functools.lru_cache(maxsize=1)
def _default_budget(moment: int) -> int:
    return rounded_down(available_memory() // 2)


def rounded_down(nbytes: int) -> int:
    """To four binary digits, so that repeated jobs get the same plan and the same kernels."""
    dropped = max(nbytes.bit_length() - 4, 0)
    return max(nbytes >> dropped << dropped, 1)


NAMES = tuple(field.name for field in fields(Options))


def resolve(given: Mapping[str, Any]) -> Options:
    """The options of one call: its arguments, then `config`, then the environment."""
    environment = {
        name: value
        for name in NAMES
        if name not in ("storage_options", "cache") and (value := os.environ.get(f"OOC_{name.upper()}"))
    }
    chosen = {**_configured.get(), **_checked(given)}
    try:
        return Options(**_checked({k: v for k, v in environment.items() if k not in chosen}), **chosen)
    except ValueError as error:
        raise ValueError(f"An OOC_* environment variable is wrong: {error}") from None


@contextmanager
def _configure(options: Mapping[str, Any]) -> Iterator[None]:
    token = _configured.set({**_configured.get(), **options})
    try:
        yield
    finally:
        _configured.reset(token)


def config(**options: Any) -> Any:
    """A context manager that sets default options for the current thread.

    An argument of a call wins over these, and these win over the environment, where `OOC_MEMORY`,
    `OOC_DEVICE` and their like set every option but `storage_options` and `cache`.

    Args:
        **options: Any of the following.
            `memory`: the budget, in bytes or as text such as "4GB". By default, half of what is available.
            `device`: where kernels run, such as "cpu" or "gpu:1", a list of devices, or "all".
            `device_memory`: the budget on each device.
            `executor`: a Dask client or a scheduler's address, to run on its workers.
            `scratch`: the folder or URL for intermediate results that do not fit in memory.
            `progress`: whether to show a progress bar.
            `precision`: "highest", or "fast" for products in TF32 or bfloat16 where hardware has them.
            `storage_options`: settings of the object store behind a URL, such as credentials.
            `cache`: an `ooc.Cache`, which keeps the inputs that fit in memory for the next job.

    Example:
        >>> with ooc.config(memory="2MB"):
        ...     ooc.explain(ooc.arange(10).sum()).budget
        2000000
    """
    return _configure(_checked(options))


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in NAMES:
            raise TypeError(f"Unknown option {name!r}. The options are {', '.join(NAMES)}.")
    return {name: _checked_value(name, value) for name, value in given.items() if value is not None}


def _checked_value(name: str, value: Any) -> Any:
    if name in ("memory", "device_memory"):
        return parse_bytes(value, name)
    if name == "device":
        # A jax.Device does not pickle, and its name finds it again.
        return tuple(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name == "scratch":
        return os.fspath(value)
    if name == "progress":
        switch = _SWITCHES.get(str(value).lower())
        if switch is None:
            raise ValueError(f"progress={value!r} is not a switch. Pass True or False.")
        return switch
    if name == "cache" and not isinstance(value, Cache):
        raise TypeError(
            f"cache={value!r} is not a cache. Make one with ooc.Cache(), and pass that same object to each "
            "job. It takes its size from memory=."
        )
    if name == "precision" and value not in ("highest", "fast"):
        raise ValueError(f'precision={value!r} is unknown. Pass "highest" or "fast".')
    return value
