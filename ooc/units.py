"""Read and write amounts of bytes as people spell them."""

import math
import numbers
import re

_AMOUNT = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp]|e(?=i?b))(i?))?b?\s*", re.IGNORECASE)
_PREFIXES = "kMGTPE"


def parse_bytes(amount: object, name: str) -> int:
    """The number of bytes in `4_000_000`, `"4MB"` or `"512 MiB"`; `name` is for the error."""
    advice = f'Pass a positive number of bytes, or text such as {name}="4GB" or {name}="512MiB".'
    if isinstance(amount, str):
        match = _AMOUNT.fullmatch(amount.replace("_", ""))
        if not match:
            raise ValueError(f"{name}={amount!r} is not an amount of memory. {advice}")
        number, prefix, binary = match.groups()
        power = _PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
        value = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        value = float(amount)
    else:
        raise TypeError(f"{name}={amount!r} is not an amount of memory. {advice}")
    if not 1 <= value < math.inf:
        raise ValueError(f"{name}={amount!r} is not a usable amount of memory. {advice}")
    return round(value)


def format_bytes(count: float) -> str:
    """Three digits and a unit, in a form that `parse_bytes` reads."""
    if count < 1000:
        return f"{count:.0f}B"
    for prefix in _PREFIXES:
        count /= 1000
        if count < 999.5 or prefix == _PREFIXES[-1]:
            break
    return f"{count:.3g}{prefix}B"
