"""Compare `ooc.jit` with `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import ooc


def with_gradients(f):
    """`f`'s results, and the gradients in its float arguments of the cubes of its inexact results."""

    def cubes(*arguments):
        results = f(*arguments)
        inexact = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.inexact)]
        return sum(((y.real + y.imag) ** 3).sum() for y in inexact), results

    def both(*arguments):
        floats = [i for i, x in enumerate(arguments) if jnp.issubdtype(x.dtype, jnp.floating)]
        return jax.grad(cubes, floats, has_aux=True)(*arguments)

    return both


def assert_matches_jax(f, *arguments, memory, tolerance=1e-4):
    lazy = ooc.jit(f)(*map(ooc.asarray, arguments))
    # On a GPU, JAX leaves it open which of two updates to one place wins.
    with jax.default_device(jax.devices("cpu")[0]):
        # Optimising would take longer than anything else here.
        expected = jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})(*arguments)
    (found,) = ooc.compute(ooc.persist(lazy, memory=memory))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if jnp.issubdtype(ours.dtype, jnp.inexact):
            scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)
    return lazy
