"""Keep JAX's store of traces from growing with each shape on which a user's function is traced."""

import itertools

from ooc import compat

# A trace leaves about 100 kB in JAX, and what is dropped takes milliseconds to make again.
_TRACES_BETWEEN_CLEARINGS = 32

_traces = itertools.count(1)


def note_trace() -> None:
    """Compiling clears that store too, but arrays of many shapes may share their tiles and so their code."""
    if next(_traces) % _TRACES_BETWEEN_CLEARINGS == 0:
        compat.forget_library_traces()
