"""Notice that this process was forked from one in which JAX had started, where a kernel would hang."""

import os
import sys

_parent_had_started = _stranded = False


def _before_fork() -> None:
    global _parent_had_started
    if "jax" in sys.modules:
        from ooc import compat

        _parent_had_started = compat.runtime_has_started()


def _in_child() -> None:
    global _stranded
    _stranded = _parent_had_started


def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_own_runtime() -> None:
    """A fork copies JAX's queues but not the threads that serve them."""
    if _stranded:
        raise RuntimeError(
            "This process was forked after its parent had used JAX or run an ooc job, and JAX would hang "
            'here. Start it with the "spawn" method, as in multiprocessing.get_context("spawn").Pool(), '
            "or fork before the first job."
        )
