"""Compare lazy results with NumPy's."""

import numpy as np

import ooc


def assert_same(got, want, rtol=0.0, label=""):
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    if rtol and want.dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=rtol, atol=np.finfo(want.dtype).tiny, err_msg=str(label))
    else:
        np.testing.assert_array_equal(got, want, err_msg=str(label))


def check(lazy, want, rtol=0.0, label="", memory="16kB"):
    """That `lazy` announces, and computes to, the shape, type and values of `want`."""
    if isinstance(want, tuple | list):
        for got, part in zip(lazy, want, strict=True):
            check(got, part, rtol, label, memory)
        return
    assert isinstance(lazy, ooc.Array), label
    assert (lazy.shape, lazy.dtype) == (want.shape, want.dtype), label
    assert_same(lazy.compute(memory=memory), want, rtol, label)


def outcome(function, *arguments):
    """The result, or the built-in class of the error."""
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
