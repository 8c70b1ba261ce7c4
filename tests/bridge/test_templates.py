"""A repeated call takes the graph of the one before, with its own arrays."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from ooc.bridge.templates import Template
from tests.support.measuring import whole_numbers

A, B = (whole_numbers((12, 12), seed=seed) for seed in range(2))


@pytest.fixture
def lowered(monkeypatch):
    calls, lower = [], Template._lowered
    monkeypatch.setattr(Template, "_lowered", lambda *args: calls.append(1) or lower(*args))
    return calls


def test_other_batches_and_scalars_are_not_lowered_again(lowered):
    def f(x, w, rate):
        return (x[::2].reshape(4, 6) @ w[:6]).max(1) * rate

    jitted, data = ooc.jit(f), ooc.asarray(A.astype("f8"))
    for i in range(3):
        rows = slice(4 * i, 4 * i + 4)
        np.testing.assert_array_equal(jitted(data[rows], B + i, i).compute(), f(A[rows], B + i, i))
    assert len(lowered) == 1


def test_arguments_that_are_alike_in_one_call_differ_in_the_next():
    closed = jnp.asarray(A)

    def f(x, y, positions):
        return x @ y.T - closed + positions * jnp.arange(12)

    jitted, a, b = ooc.jit(f), ooc.asarray(A), ooc.asarray(B)
    other = np.arange(12)[::-1]
    for arguments in [(closed, closed, ooc.arange(12)), (a, a, other), (a, b, other), (a.T, b * 2, other)]:
        np.testing.assert_array_equal(jitted(*arguments).compute(), f(*map(np.asarray, arguments)))


def test_a_callback_runs_in_every_call():
    answers = iter(np.arange(3, dtype="f4"))
    jitted = ooc.jit(lambda x: x + jax.pure_callback(lambda: next(answers), jax.ShapeDtypeStruct((), "f4")))
    for i in range(3):
        np.testing.assert_array_equal(jitted(ooc.asarray(A)).compute(), A + i)


def test_no_argument_is_kept_alive():
    jitted, values = ooc.jit(lambda x: x * 2), A.copy()
    reference = weakref.ref(values)
    jitted(ooc.asarray(values))
    del values
    assert reference() is None
