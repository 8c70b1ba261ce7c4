"""What makes two runs the same job, in terms that hold from one process to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ooc import graph
from ooc.options import Options


def identify(nodes: Sequence[graph.Node], outputs: object, options: Options) -> dict[str, Any] | str:
    """Digests of the expression, each input, the outputs and the settings; or why there can be none."""
    for node in graph.walk(nodes):
        if isinstance(node, graph.Apply) and not node.kernel.resumable:
            return f"{node.kernel.name} cannot be recognised from one run to the next"
    inputs = []
    for reader in graph.readers(nodes):
        if (fingerprint := reader.fingerprint()) is None:
            return f"there is no way to tell whether {reader.name} has changed"
        inputs.append(graph.digest_of(fingerprint).hex())
    return {
        "expression": graph.structure_digest(nodes),
        "inputs": inputs,
        "outputs": graph.digest_of(outputs).hex(),
        "settings": repr((options.precision, options.device, jax.default_backend(), jax.__version__)),
    }


def difference(
    earlier: Mapping[str, Any], present: Mapping[str, Any], nodes: Sequence[graph.Node]
) -> str | None:
    """Why two identities are not the same job, if they are not. `nodes` are the present one's."""
    if earlier["expression"] != present["expression"]:
        # The digest covers the kernels' names and fields, which belong to the release.
        return "the expression has changed, or another release of ooc built it from other kernels"
    for reader, before, now in zip(graph.readers(nodes), earlier["inputs"], present["inputs"], strict=True):
        if before != now:
            return f"an input has changed: {reader.name if reader.shape else 'a scalar in the expression'}"
    if earlier["outputs"] != present["outputs"]:
        return "the targets, or their chunks, shards or compressor, have changed"
    if earlier["settings"] != present["settings"]:
        return "the device, the precision or the version of JAX has changed"
    return None
