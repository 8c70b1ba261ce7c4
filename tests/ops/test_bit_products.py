"""Products of boolean matrices that are large enough to be packed into bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ooc
from ooc.ops.products import bits
from ooc.scheduler.runtime import platforms


@pytest.mark.parametrize(("order", "dtype"), [("C", np.int32), ("F", bool)])
def test_counting_bits_gives_the_product(order, dtype, monkeypatch):
    used, count_shared = [], bits.count_shared
    monkeypatch.setattr(bits, "count_shared", lambda a, b: used.append(a.shape) or count_shared(a, b))
    monkeypatch.setattr(platforms, "features", lambda _: frozenset())
    rng, share = np.random.default_rng(0), 0.02 if dtype is bool else 0.6
    a, b = (np.asarray(rng.random((rows, 1101)) < share, order=order) for rows in (300, 261))
    product = ooc.matmul(ooc.asarray(a), ooc.asarray(b).T, dtype=dtype).compute(device="cpu")
    assert used
    assert_array_equal(product, (a.astype(float) @ b.T).astype(dtype), strict=True)
