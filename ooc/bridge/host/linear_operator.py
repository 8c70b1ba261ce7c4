"""A fixed matrix on disk as a linear map, for JAX code and for SciPy's iterative solvers."""

from __future__ import annotations

import dataclasses
import math
import os
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ooc import compat, forks, graph
from ooc.array import Array
from ooc.blocks.adapters.wrap import wrap
from ooc.bridge.host import callbacks
from ooc.errors import MemoryBudgetError
from ooc.graph import Node
from ooc.jobs.compute import compute
from ooc.jobs.runner import Runner
from ooc.jobs.shared_parts import shared_by_passes
from ooc.options import Options, resolve
from ooc.scheduler.fusion.pushdown import push_down

# Earlier releases can deadlock when a callback runs compiled code of its own.
_FIRST_SAFE_JAX = (0, 12, 1)
# A loaded matrix of another type than its operand is cast this much at a time, which stays in the cache.
_CAST_BYTES = 2**20


class _LoadedMatrix:
    """A matrix in memory. Its products need nothing of JAX, so a callback for one cannot deadlock."""

    streams = False

    def __init__(self, values: np.ndarray, spare: int) -> None:
        self.shape, self.dtype = values.shape, values.dtype
        self.node = graph.constant(values)
        self._values, self._cast_bytes = values, min(spare, _CAST_BYTES)

    def times(self, x: np.ndarray, transposed: bool, *, on_host: bool = False) -> np.ndarray:
        dtype = np.dtype(np.float32) if x.dtype in (np.float16, jnp.bfloat16) else x.dtype
        columns = x.astype(dtype, copy=False)
        with np.errstate(all="ignore"):
            if dtype == self.dtype:
                return ((self._values.T if transposed else self._values) @ columns).astype(
                    x.dtype, copy=False
                )
            # NumPy would cast the whole matrix at once.
            result = np.zeros((self.shape[transposed], x.shape[1]), dtype)
            step = max(self._cast_bytes // max(self.shape[1] * dtype.itemsize, 1), 1)
            for start in range(0, self.shape[0], step):
                rows = slice(start, start + step)
                if transposed:
                    result += self._values[rows].astype(dtype).T @ columns[rows]
                else:
                    result[rows] = self._values[rows].astype(dtype) @ columns
            return result.astype(x.dtype, copy=False)


class _StreamedMatrix:
    """A matrix for which each product is a job."""

    streams = True

    def __init__(self, node: Node, options: Options) -> None:
        self.shape, self.dtype = node.shape, node.dtype
        self.node, self._runner = node, Runner("operator", options)
        (pushed,) = push_down([node])
        with suppress(MemoryBudgetError):
            if parts := _worth_loading(pushed, options.budget):
                loaded = dict(zip(parts, self._runner.load_nodes(parts), strict=True))
                (self.node,) = graph.substitute([pushed], loaded)

    def times(self, x: np.ndarray, transposed: bool, *, on_host: bool = False) -> np.ndarray:
        matrix = (Array(self.node).T if transposed else Array(self.node)).astype(x.dtype)
        product = matrix @ Array(graph.constant(x))
        return self._runner.compute_nodes([product._node], **({"device": "cpu"} if on_host else {}))[0]


def _worth_loading(root: Node, budget: int) -> list[Node]:
    """What every product would repeat: small reductions such as column means, and inputs that all fit."""
    shared = shared_by_passes(root, budget // 8)
    rest = graph.walk([root], lambda node: () if node in shared else node.operands)
    parts = [*shared, *(x for x in rest if isinstance(x, graph.Source) and x.reader.layout.stored)]
    return parts if sum(part.nbytes for part in parts) <= budget // 2 else shared


_Matrix = _LoadedMatrix | _StreamedMatrix


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Operator:
    """What `ooc.operator` returns. It may be closed over by a jitted function, or passed to one.

    Example:
        >>> op = ooc.operator(np.ones((2, 3), np.float32))
        >>> op.T
        ooc.operator(shape=(3, 2), dtype=float32)
    """

    _matrix: _Matrix
    _transposed: bool = False
    ndim = 2
    # Makes NumPy leave `x @ op` to `__rmatmul__`.
    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and of columns."""
        return self._matrix.shape[::-1] if self._transposed else self._matrix.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the matrix."""
        return self._matrix.dtype

    @property
    def T(self) -> Operator:
        """The transpose, which shares the matrix."""
        return Operator(self._matrix, not self._transposed)

    def __repr__(self) -> str:
        return f"ooc.operator(shape={self.shape}, dtype={self.dtype})"

    def __matmul__(self, x: Any) -> jax.Array:
        operand = self._operand(x)
        return self._along(operand, max(operand.ndim - 2, 0), f"{self!r} @ x")

    def __rmatmul__(self, x: Any) -> jax.Array:
        operand = self._operand(x)
        return self.T._along(operand, operand.ndim - 1, f"x @ {self!r}")

    def matvec(self, x: Any) -> np.ndarray:
        """`w @ x` for SciPy: a NumPy vector or matrix in and out, with NumPy's result type.

        Args:
            x: A vector or matrix with one row for each column of `w`.

        Example:
            >>> ooc.operator(np.array([[1, 2], [3, 4]])).matvec([1, 0])
            array([1, 3])
        """
        x = np.asarray(x)
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise ValueError(
                f"x has shape {x.shape}, but must be a vector or matrix of {self.shape[1]} rows "
                f"to be multiplied by {self!r}."
            )
        columns = (x if x.ndim == 2 else x[:, None]).astype(np.result_type(self.dtype, x.dtype), copy=False)
        return self._matrix.times(columns, self._transposed).reshape(self.shape[0], *x.shape[1:])

    def rmatvec(self, x: Any) -> np.ndarray:
        """As `matvec`, with the conjugate transpose of `w`.

        Args:
            x: A vector or matrix with one row for each row of `w`.

        Example:
            >>> ooc.operator(np.array([[1, 2], [3, 4]])).rmatvec([1, 0])
            array([1, 2])
        """
        return self.T.matvec(np.asarray(x).conj()).conj()

    matmat = matvec
    rmatmat = rmatvec

    def _operand(self, x: Any) -> jax.Array:
        if isinstance(x, Array | Operator):
            raise TypeError(
                f"{self!r} multiplies JAX and NumPy arrays, not {type(x).__name__}. Multiply the ooc arrays "
                "themselves for a lazy product, or call to_jax() on the operand."
            )
        forks.require_own_runtime()
        operand = jnp.asarray(x)
        return operand.astype(jnp.result_type(jax.dtypes.canonicalize_dtype(self.dtype), operand.dtype))

    def _along(self, x: jax.Array, axis: int, expression: str) -> jax.Array:
        """The matrix applied along one axis of `x`, in one pass whatever the other axes."""
        if not x.ndim or x.shape[axis] != self.shape[1]:
            raise ValueError(
                f"In {expression}, x has shape {x.shape}, but its contracted axis needs "
                f"length {self.shape[1]}."
            )
        x = jnp.moveaxis(x, axis, 0)
        columns = x.reshape(len(x), math.prod(x.shape[1:]))
        product = _product.bind(columns, matrix=self._matrix, transposed=self._transposed)
        return jnp.moveaxis(product.reshape(self.shape[0], *x.shape[1:]), 0, axis)


def operator(w: Any, **options: Any) -> Operator:
    """The fixed matrix `w`, stored or lazy, as a linear map for use inside your own JAX code.

    `op @ x`, `x @ op` and `op.T` take and return JAX arrays, and work under `grad`, `vmap` and `jit`.
    `scipy.sparse.linalg` accepts it too. A matrix that fits `memory` is read once, by this call; a
    larger one is read once for each product, and needs jax 0.12.1 or later inside compiled code.

    Args:
        w: An ooc array with two axes, or anything that `ooc.asarray` takes. It must not be traced.
        **options: `memory`, `scratch` and the other options of `ooc.config`. They are fixed now, for all
            products.

    Example:
        >>> op = ooc.operator(np.array([[1, 2], [3, 4]], np.float32))
        >>> jax.grad(lambda x: (op @ x).sum())(jnp.ones(2)).tolist()
        [4.0, 6.0]
    """
    chosen = resolve(options)
    chosen = dataclasses.replace(chosen, memory=chosen.budget)
    if isinstance(w, str | os.PathLike):
        raise TypeError(f"operator takes an array, not a path. Pass ooc.open({os.fspath(w)!r}).")
    if isinstance(w, jax.core.Tracer):
        raise TypeError("The matrix of an operator is fixed, but this one is being traced. Use ooc.jit.")
    node = w._node if isinstance(w, Array) else graph.source(wrap(w))
    if node.ndim != 2:
        raise ValueError(f"operator takes a matrix, but w has shape {node.shape}. Reshape it to two axes.")
    compat.cache_weakly(_LoadedMatrix, _StreamedMatrix)
    # The caller may be tracing, and the jobs must run, not be traced.
    with jax.core.eval_context():
        if node.nbytes <= chosen.budget:
            with suppress(MemoryBudgetError):
                return Operator(_LoadedMatrix(compute([node], chosen)[0], chosen.budget - node.nbytes))
        return Operator(_StreamedMatrix(node, chosen))


def _evaluate(x: jax.Array, *, matrix: _Matrix, transposed: bool) -> jax.Array:
    # Without an outer jit every derivative ends here, with concrete values, and needs no callback.
    return jnp.asarray(matrix.times(np.asarray(x), transposed))


def _abstract(x: Any, *, matrix: _Matrix, transposed: bool) -> tuple[Any, Any]:
    # Unordered callbacks can fill XLA's threads, and leave none for the kernels that they start.
    result = jax.core.ShapedArray((matrix.shape[transposed], x.shape[1]), x.dtype)
    return result, callbacks.effects(matrix.streams)


def _transpose(cotangent: Any, x: Any, *, matrix: _Matrix, transposed: bool) -> list[Any]:
    return [_product.bind(cotangent, matrix=matrix, transposed=not transposed)]


def _batch(operands: Any, axes: Any, *, matrix: _Matrix, transposed: bool) -> tuple[jax.Array, int]:
    x = jnp.moveaxis(operands[0], axes[0], 1)
    return Operator(matrix, transposed)._along(x, 0, "vmap"), 1


def _lower(context: Any, x: Any, *, matrix: _Matrix, transposed: bool) -> Any:
    if matrix.streams and (jax.__version_info__ < _FIRST_SAFE_JAX or callbacks.spans_devices(context)):
        cause = "on several devices" if callbacks.spans_devices(context) else f"on jax {jax.__version__}"
        raise NotImplementedError(
            f"{Operator(matrix, transposed)!r} is larger than its memory budget, and streaming it inside "
            f"jax.jit, scan or other compiled code can deadlock {cause}. Use jax.grad without jax.jit "
            "around it, or ooc.jit with the matrix as an argument, or a memory= that holds the matrix, "
            "or one device on jax 0.12.1 or later."
        )
    # An accelerator waits for the callback, and so cannot run its kernels.
    on_host = tuple(context.module_context.platforms) != ("cpu",)

    def multiply(columns: np.ndarray) -> list[np.ndarray]:
        with jax.core.eval_context():
            return [matrix.times(columns.copy(), transposed, on_host=on_host)]

    return callbacks.lower(context, x, multiply, ordered=matrix.streams)


_product = Primitive("ooc_operator")
_product.def_impl(_evaluate)
_product.def_effectful_abstract_eval(_abstract)
ad.deflinear2(_product, _transpose)
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, _lower, cacheable=False)
