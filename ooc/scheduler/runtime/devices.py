"""Find devices by name, and how much memory they have."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import jax

from ooc.options import rounded_down

_PLATFORMS = ("cpu", "gpu", "tpu")
# The rest is left to the runtime's own workspaces and to fragmentation.
_USABLE_DEVICE_MEMORY = 0.8


def find_devices(names: str | tuple[str, ...] | None) -> list[Any]:
    """The local devices that the option `device` names."""
    if names == "all":
        return jax.local_devices()
    if names is None:
        default = jax.config.jax_default_device
        return [jax.local_devices()[0] if default is None else find_device(str(default))]
    if not names:
        raise ValueError(f"device={names!r} names no device. {_present()}")
    return list(dict.fromkeys(map(find_device, [names] if isinstance(names, str) else names)))


def find_device(name: str) -> Any:
    platform, _, number = name.lower().partition(":")
    with suppress(RuntimeError, ValueError):
        for index, device in enumerate(jax.local_devices(backend=platform) if platform else ()):
            if not number or (
                str(device).lower() == name.lower() if jax.process_count() > 1 else index == int(number)
            ):
                return device
    for device in _all_local():
        if name in (str(device), repr(device)):
            return device
    raise ValueError(f"There is no device {name!r}. {_present()}")


def host_device() -> Any:
    """A CPU device, unless JAX was started without one."""
    with suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return jax.local_devices()[0]


def _all_local() -> list[Any]:
    found = list(jax.local_devices())
    for platform in _PLATFORMS:
        with suppress(RuntimeError):
            found += jax.local_devices(backend=platform)
    return list(dict.fromkeys(found))


def _present() -> str:
    return f"The devices present are {', '.join(repr(f'{d.platform}:{d.id}') for d in _all_local())}."


def free_device_memory(device: Any, assumed: int | None = None) -> int | None:
    """None where the device computes in host memory, and `assumed` where it does not report any."""
    if device.platform == "cpu":
        return None
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        if assumed is not None:
            return assumed
        raise ValueError(
            f'The device {device} does not report its memory. Pass device_memory, such as "8GB".'
        )
    return rounded_down(int((stats["bytes_limit"] - stats.get("bytes_in_use", 0)) * _USABLE_DEVICE_MEMORY))
