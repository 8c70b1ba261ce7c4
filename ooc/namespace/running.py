"""Run several arrays at once, so that they share their passes over the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ooc.array import Array
from ooc.jobs.compute import compute as compute_nodes
from ooc.jobs.compute import explain as explain_nodes
from ooc.jobs.compute import persist as persist_nodes
from ooc.options import resolve
from ooc.scheduler.plan import Plan


def compute(*xs: Any, **options: Any) -> tuple:
    """The values of `xs` in NumPy. Each may be a pytree; leaves that are not ooc arrays pass through."""
    chosen = resolve(options)
    return _mapped(xs, lambda arrays: compute_nodes([x._node for x in arrays], chosen))


def persist(tree: Any, /, **options: Any) -> Any:
    """`tree` with each ooc array computed now, and kept in memory or `scratch` while it is in use."""
    chosen = resolve(options)

    def kept(arrays: list[Array]) -> list[Array]:
        nodes = persist_nodes([x._node for x in arrays], chosen)
        return [Array(node, _weak=x._weak) for node, x in zip(nodes, arrays, strict=True)]

    return _mapped(tree, kept)


def explain(*xs: Any, **options: Any) -> Plan:
    """The plan for storing `xs`, with `stages`, `bytes_read`, `bytes_written` and `peak_memory`."""
    nodes = [leaf._node for leaf in jax.tree.leaves(xs) if isinstance(leaf, Array)]
    if not nodes:
        raise TypeError("explain() got no ooc array. Pass the lazy arrays of the job, before computing them.")
    return explain_nodes(nodes, resolve(options))


def _mapped(tree: Any, run: Callable[[list[Array]], Sequence[Any]]) -> Any:
    leaves, layout = jax.tree.flatten(tree)
    results = iter(run([leaf for leaf in leaves if isinstance(leaf, Array)]))
    return jax.tree.unflatten(layout, [next(results) if isinstance(leaf, Array) else leaf for leaf in leaves])
