"""The public forms of products and covariances."""

from ooc.array import lifted
from ooc.ops.products import covariance
from ooc.ops.products import functions as products

dot = lifted(products.dot)
einsum = lifted(products.einsum)
inner = lifted(products.inner)
matmul = lifted(products.matmul)
outer = lifted(products.outer)
tensordot = lifted(products.tensordot)
vdot = lifted(products.vdot)
vecdot = lifted(products.vecdot)

corrcoef = lifted(covariance.corrcoef)
cov = lifted(covariance.cov)
