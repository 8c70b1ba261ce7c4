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
    """The values of `xs` in NumPy, from one job, so that they share their passes over the data.

    Args:
        *xs: Lazy arrays, or pytrees of them. Together their values must fit in `memory`.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Returns:
        A tuple with one item for each of `xs`. Leaves that are not ooc arrays pass through.

    Example:
        >>> x = ooc.arange(4)
        >>> ooc.compute(x.sum(), {"top": x.max()}, memory="1MB")
        (array(6), {'top': array(3)})
    """
    chosen = resolve(options)
    return _mapped(xs, lambda arrays: compute_nodes([x._node for x in arrays], chosen))


def persist(tree: Any, /, **options: Any) -> Any:
    """`tree` with each ooc array computed now, in one job, and kept for as long as it is in use.

    Values stay in memory while all that the process has persisted fits a quarter of `memory`. The rest go
    to `scratch`, and are removed when nothing refers to them any more. To keep a result, use `store`.

    Args:
        tree: A lazy array, or a pytree of them. Other leaves pass through.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Example:
        >>> doubled = ooc.persist(ooc.arange(3) * 2)
        >>> doubled.compute()
        array([0, 2, 4])
    """
    chosen = resolve(options)

    def kept(arrays: list[Array]) -> list[Array]:
        nodes = persist_nodes([x._node for x in arrays], chosen)
        return [Array(node, _weak=x._weak) for node, x in zip(nodes, arrays, strict=True)]

    return _mapped(tree, kept)


def explain(*xs: Any, **options: Any) -> Plan:
    """The plan for storing `xs`. Nothing is read or run.

    Args:
        *xs: Lazy arrays, or pytrees of them.
        **options: `memory`, `scratch` and the other options of `ooc.config`.

    Returns:
        The plan, which prints as a table and has `stages`, `bytes_read`, `bytes_written` and `peak_memory`.

    Example:
        >>> x = ooc.ones((10**5, 10**5), np.float32)
        >>> plan = ooc.explain(x + 1, memory="1GB")
        >>> len(plan.stages), plan.bytes_written, plan.peak_memory <= 10**9
        (1, 40000000000, True)
    """
    nodes = [leaf._node for leaf in jax.tree.leaves(xs) if isinstance(leaf, Array)]
    if not nodes:
        raise TypeError("explain() got no ooc array. Pass the lazy arrays of the job, before computing them.")
    return explain_nodes(nodes, resolve(options))


def _mapped(tree: Any, run: Callable[[list[Array]], Sequence[Any]]) -> Any:
    leaves, layout = jax.tree.flatten(tree)
    results = iter(run([leaf for leaf in leaves if isinstance(leaf, Array)]))
    return jax.tree.unflatten(layout, [next(results) if isinstance(leaf, Array) else leaf for leaf in leaves])
