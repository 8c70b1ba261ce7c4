"""The docstrings of public functions, classes and methods: their examples run."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ooc
from tests.support import public_calls

PUBLIC = public_calls.everything()


def examples_by_name():
    """Each docstring that has an example, once, though several names may share it."""
    names = {}
    for name, value in PUBLIC.items():
        if ">>>" in (text := inspect.getdoc(value) or ""):
            names.setdefault(text, name)
    return {name: text for text, name in names.items()}


EXAMPLES = examples_by_name()


def failures(name, docstring):
    """doctest's report on the examples that failed, or ""."""
    imported = {"ooc": ooc, "np": np, "jax": jax, "jnp": jnp}
    test = doctest.DocTestParser().get_doctest(docstring, imported, name, None, 0)
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if report := failures(name, EXAMPLES[name]):
        pytest.fail(report, pytrace=False)


def test_a_wrong_example_is_caught():
    assert failures("right", ">>> int(np.add(1, 1))\n2") == ""
    assert "Expected:\n    3" in failures("wrong", ">>> int(np.add(1, 1))\n3")


def test_every_kind_of_public_name_is_searched():
    functions = {"ooc.jit", "ooc.sum", "ooc.linalg.qr", "ooc.genomics.open", "ooc.random.default_rng"}
    methods = {"Array.store", "Array.chunks", "Generator.normal", "Table.add", "Operator.matvec"}
    assert functions | methods | {"ooc.Array", "Recorder.__call__"} <= PUBLIC.keys()
