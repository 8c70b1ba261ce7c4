"""See moves of an array in memory as one strided view of it, which needs no reading."""

import numpy as np

from ooc.graph import Node, Reshape, Slice, Source, View


def view_in_memory(node: Node) -> np.ndarray | None:
    """The values of `node`; None if they are not in memory, or if NumPy would have to copy them."""
    if isinstance(node, Source):
        return node.reader.view()
    if not isinstance(node, Slice | View | Reshape) or (x := view_in_memory(node.operands[0])) is None:
        return None
    if isinstance(node, Slice):
        return x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in node.ranges)]
    if isinstance(node, View):
        places = [axis for axis in node.axes if axis is not None]
        x = x.reshape([node.shape[axis] for axis in places]).transpose(np.argsort(places).tolist())
        repeated = tuple(axis for axis in range(node.ndim) if axis not in places)
        return np.broadcast_to(np.expand_dims(x, repeated), node.shape)
    try:
        return x.reshape(node.shape, copy=False)
    except ValueError:
        return None
