"""Linear algebra on matrices larger than memory, under NumPy's names.

Factorisations and solvers run when called, take the usual options and return persisted arrays.
"""

from numpy.linalg import LinAlgError

from ooc.linalg.gram_schmidt import qr
from ooc.linalg.least_squares import lstsq
from ooc.linalg.lu import det, inv, slogdet, solve
from ooc.linalg.norms import matrix_norm, norm, vector_norm
from ooc.linalg.positive_definite import cholesky
from ooc.linalg.products import diagonal, multi_dot, outer, trace
from ooc.linalg.singular_values import svd, svdvals
from ooc.linalg.triangular import solve_triangular
from ooc.linalg.truncated import truncated_eigh, truncated_svd
from ooc.namespace.manipulation import matrix_transpose
from ooc.namespace.products import matmul, tensordot, vecdot

__all__ = [
    "LinAlgError",
    "cholesky",
    "det",
    "diagonal",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "truncated_eigh",
    "truncated_svd",
    "vecdot",
    "vector_norm",
]
