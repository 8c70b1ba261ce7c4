"""What does not fit is refused before any work, with the user's line and a way round that works."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.sparse
from jax.experimental import sparse
from jax.interpreters import mlir

import ooc

MEMORY = 200_000
rng = np.random.default_rng(0)
X = rng.standard_normal((200, 200), np.float32)
A = np.float32(X @ X.T / 200 + np.diag(np.r_[50, np.ones(199)]))
ROWS, COLUMNS = rng.integers(0, 200, (2, 200), np.int32)


def draw(kind):
    return jax.random.uniform(jax.random.key(0, impl=kind), (300, 300))


def spectra(x):
    return jax.scipy.signal.stft(x.ravel(), nperseg=64, boundary=None, padded=False)[2]


# For each primitive: what is refused, the advice, the advice followed, and the right answer.
CASES = {
    "cholesky": (
        lambda a: jnp.linalg.cholesky(a),
        "ooc.linalg.cholesky",
        lambda a: ooc.linalg.cholesky(a),
        lambda: np.linalg.cholesky(A),
    ),
    "eigh": (
        lambda a: jnp.linalg.eigvalsh(a),
        "ooc.linalg.truncated_eigh",
        lambda a: ooc.linalg.truncated_eigh(a, 1)[0],
        lambda: scipy.linalg.eigvalsh(A)[-1:],
    ),
    "fft": (
        lambda a: jnp.fft.fft(a.ravel()),
        "jax.scipy.signal.stft",
        lambda a: ooc.jit(spectra)(a)[1],
        lambda: scipy.signal.stft(A.ravel(), nperseg=64, boundary=None, padded=False)[2][1],
    ),
    "random_bits": (
        lambda a: jax.random.uniform(jax.random.key(0, impl="rbg"), (300, 300)),
        "default generator",
        lambda a: ooc.jit(draw, static_argnums=0)("threefry2x32").max(0),
        lambda: draw("threefry2x32").max(0),
    ),
    "shard_map": (
        lambda a: jax.pmap(lambda a: a - jax.lax.pmean(a[0], "i"), "i")(a[None]),
        "jax.vmap with the same axis_name",
        lambda a: ooc.jit(jax.vmap(lambda a: a - jax.lax.pmean(a[0], "i"), axis_name="i"))(a[None])[0],
        lambda: A - A[0],
    ),
    "bcoo_dot_general": (
        lambda a: sparse.BCOO((a[0], np.c_[ROWS, COLUMNS]), shape=a.shape) @ a,
        "jax.ops.segment_sum",
        lambda a: ooc.jit(lambda a: jax.ops.segment_sum(a[0][:, None] * a[COLUMNS], ROWS, len(a)))(a),
        lambda: scipy.sparse.coo_array((A[0], (ROWS, COLUMNS)), shape=A.shape) @ A,
    ),
    "pure_callback": (
        lambda a: jax.pure_callback(np.sin, a, a),
        "hand it less",
        lambda a: ooc.jit(lambda a: jax.pure_callback(np.sin, a[0], a[0]))(a),
        lambda: np.sin(A[0]),
    ),
}


@pytest.mark.parametrize("primitive", CASES)
def test_a_refusal_names_the_primitive_the_line_and_a_way_round(primitive):
    refused, advice, followed, expected = CASES[primitive]
    place = rf"{primitive}, at \S*test_ways_round.py:{inspect.getsourcelines(refused)[1]},"
    with ooc.config(memory=MEMORY):
        with pytest.raises(ooc.MemoryBudgetError, match=f"{place}.*{re.escape(advice)}"):
            ooc.explain(ooc.jit(refused)(ooc.asarray(A)).sum())
        found = ooc.persist(ooc.asarray(followed(ooc.asarray(A))))
    np.testing.assert_allclose(found.compute(), expected(), rtol=1e-3, atol=1e-4)


def test_the_budget_that_a_refusal_names_is_enough_for_more_than_four_mebibytes():
    x = rng.standard_normal(2**20 + 2**16, np.float32)
    lazy = abs(ooc.jit(jnp.fft.rfft)(ooc.asarray(x))).max()
    with pytest.raises(ooc.MemoryBudgetError) as caught:
        lazy.compute(memory="4MB")
    (enough,) = re.findall(r'Pass memory="(.*?)"', str(caught.value))
    assert lazy.compute(memory=enough) == pytest.approx(abs(np.fft.rfft(x)).max(), rel=1e-4)


def test_more_keys_than_fit_are_returned_as_their_data():
    def keys():
        return jax.random.split(jax.random.key(0), MEMORY // 4)

    with ooc.config(memory=MEMORY):
        with pytest.raises(ooc.MemoryBudgetError, match=r"typed PRNG keys.*jax\.random\.key_data"):
            ooc.jit(keys)()
        data = ooc.jit(lambda: jax.random.key_data(keys()))()
        found = ooc.jit(lambda data: jax.random.bits(jax.random.wrap_key_data(data)[-1]))(data).compute()
    assert found == jax.random.bits(keys()[-1])


def test_a_refusal_of_a_librarys_own_function_names_the_call():
    with pytest.raises(ooc.MemoryBudgetError, match=r"cholesky, at \S*test_ways_round.py:"):
        ooc.explain(ooc.jit(jnp.linalg.cholesky)(A).sum(), memory=MEMORY)


def test_a_type_that_ooc_lacks_is_refused_with_its_line():
    place = r"convert_element_type, at \S*test_ways_round.py:"
    with pytest.raises(TypeError, match=rf"{place}.*dtype int4, which.*Convert it"):
        ooc.jit(lambda a: a.astype(jnp.int4).astype(np.float32))(A)


@pytest.mark.parametrize("eagerly", [jnp.sin, np.sin])
def test_an_unknown_primitive_is_tiled_if_it_is_written_in_jax(eagerly):
    primitive = jax.extend.core.Primitive("unknown")
    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.sin, multiple_results=False))
    lazy, memory = ooc.jit(lambda a: primitive.bind(a))(A).sum(0), MEMORY
    if eagerly is np.sin:
        with pytest.raises(ooc.MemoryBudgetError, match="unknown, at"):
            lazy.compute(memory=memory)
        memory *= 10
    np.testing.assert_allclose(lazy.compute(memory=memory), np.sin(A).sum(0), atol=1e-4)
