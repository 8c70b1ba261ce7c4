"""Each rule of fusion, by the stages and bytes of its plan and by NumPy's answer."""

import pickle

import numpy as np
import pytest

import ooc
from tests.support.measuring import bytes_read, compilations, stored, unwritten, whole_numbers

A, B = whole_numbers((96, 96)), whole_numbers((96, 96), seed=1)
MEMORY = "40kB"


@pytest.fixture(scope="module")
def ab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operands")
    return stored(folder / "a", A, (16, 16)), stored(folder / "b", B, (16, 16))


def test_centring_a_product_takes_two_stages_and_spills_nothing(ab, tmp_path):
    a, b = ab
    c = ooc.tanh((a - a.mean(0)) @ b / 64 + 1)
    plan = ooc.explain(c, memory=MEMORY)
    assert (len(plan.stages), plan.bytes_written) == (2, A.nbytes)
    result = c.store(tmp_path / "c", memory=MEMORY).compute()
    np.testing.assert_allclose(result, np.tanh((A - A.mean(0)) @ B / 64 + 1), atol=1e-5)


@pytest.mark.parametrize(
    ("job", "inputs"),
    [
        (lambda a, b: [(a * b).mean(0), a.std(0)], 2),
        (lambda a, b: [a.sum(0), a.sum(1), a.max(), a.T.min(0)], 1),
        (lambda a, b: [a.sum(1).max(), (a + b).sum(0) + 1], 2),
    ],
)
def test_reductions_share_one_pass(ab, job, inputs, monkeypatch):
    with bytes_read(monkeypatch) as sizes:
        results = ooc.compute(*job(*ab), memory=MEMORY)
    assert sum(sizes) == inputs * A.nbytes == ooc.explain(*job(*ab), memory=MEMORY).bytes_read
    for result, expected in zip(results, job(A, B), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_a_thousand_results_share_a_few_passes(tmp_path):
    x = unwritten(tmp_path / "x", (20_000, 20_000))
    plan = ooc.explain(*[(x > i).sum() for i in range(1000)], memory="1GB")
    assert len(plan.stages) <= 10 and plan.bytes_read <= 10 * x.nbytes and not plan.spill_bytes


def test_a_reduced_product_is_never_written(ab):
    a, b = ab
    plan = ooc.explain((a @ b).max(1), memory=MEMORY)
    assert (len(plan.stages), plan.bytes_written) == (1, 96 * 4)
    np.testing.assert_array_equal((a @ b).max(1).compute(memory=MEMORY), (A @ B).max(1))


def test_one_product_feeds_several_results_in_one_stage(ab, tmp_path):
    def job(a, b):
        return [a @ b + 1, (a @ b).T * a, (a @ b).sum()]

    assert len(ooc.explain(*job(*ab), memory=MEMORY).stages) == 1
    results = ooc.store({tmp_path / str(i): x for i, x in enumerate(job(*ab))}, memory=MEMORY)
    for result, expected in zip(results.values(), job(A, B), strict=True):
        np.testing.assert_array_equal(result.compute(), expected)


def test_thin_products_of_one_matrix_share_a_pass(ab):
    a, _ = ab
    products = [a @ B[:, :3], a @ B[:, 3:8], a @ B[:, 9], a.sum(1)]
    assert ooc.explain(*products, memory=MEMORY).bytes_read == A.nbytes
    expected = [A @ B[:, :3], A @ B[:, 3:8], A @ B[:, 9], A.sum(1)]
    for result, wanted in zip(ooc.compute(*products, memory=MEMORY), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    "gram",
    [
        lambda x: x @ x.T,
        lambda x: (x + 1).T @ (x + 1),
        lambda x: (x * 2) @ (x.T * 2) + x[0],
        lambda x: (x @ x.T).sum(),
    ],
)
def test_symmetric_products_compute_one_triangle(ab, gram, tmp_path, monkeypatch):
    x = ab[0][:90, :90]
    plan = ooc.explain(gram(x), memory="16kB")
    assert "one triangle" in str(plan)
    with bytes_read(monkeypatch) as sizes:
        result = gram(x).store(tmp_path / "c", memory="16kB")
    assert sum(sizes) == pytest.approx(plan.bytes_read, rel=0.2)
    np.testing.assert_array_equal(result.compute(), gram(A[:90, :90]))


def test_products_that_only_look_symmetric_are_not_mirrored(ab):
    for product in (lambda x: x @ x, lambda x: (x + 1) @ (x + 2).T, lambda x: (x - x[0]) @ (x.T - x[0])):
        assert "triangle" not in str(ooc.explain(product(ab[0]), memory=MEMORY))
    np.testing.assert_array_equal(product(ab[0]).compute(memory="60kB"), product(A))


def test_a_shared_value_is_recomputed_when_cheap_and_spilled_when_not(tmp_path):
    def written(inner):
        a = unwritten(tmp_path / f"a{inner}", (16384, inner))
        b = unwritten(tmp_path / f"b{inner}", (inner, 16384))
        c = a @ b
        return ooc.explain(c / c.max(), memory="256MB").bytes_written / c.nbytes

    assert (written(8), written(16384)) == (1, 2)


def test_a_corner_of_a_huge_product_reads_only_its_rows_and_columns(tmp_path):
    a = unwritten(tmp_path / "a", (10**6, 10**6))
    plan = ooc.explain(ooc.exp(a @ a)[:2048, 4096:6144], memory="1GB")
    assert plan.bytes_read == 2 * 2048 * 10**6 * 4


def test_a_deep_expression_runs_in_a_few_kernels_and_pickles():
    x, expected = ooc.asarray(A[:4, :4]), A[:4, :4]
    for i in range(10_000):
        x, expected = (x + 1, expected + 1) if i % 2 else (x.T, expected.T)
        x, expected = -x, -expected
    with compilations() as compiled:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(x)).compute(), expected)
    assert len(compiled) < 20


@pytest.mark.parametrize(
    "double",
    [
        lambda xp, x: (x + x) / 2,
        lambda xp, x: xp.maximum(x, x.T),
        lambda xp, x: xp.maximum(x, xp.roll(x, 1, 0)) - x[::-1] * 0,
        lambda xp, x: x - x.max(0) + x.max(0),
        lambda xp, x: xp.concatenate([x[1:], x[:1]]),
    ],
)
def test_shared_parts_that_double_at_each_level_stay_linear(double):
    x, expected = ooc.asarray(A[:6, :6]), A[:6, :6]
    for _ in range(100):
        x, expected = double(ooc, x), double(np, expected)
    assert len(ooc.explain(x).stages) <= 400
    np.testing.assert_array_equal(x.compute(), expected)


def test_a_value_that_one_result_could_fuse_and_another_must_read(ab):
    def job(xp, w, x):
        h = xp.maximum(x @ w, 0) - x
        return [w - x.T @ h, (h * h).sum()]

    results = ooc.compute(*job(ooc, *ab), memory="80kB")
    for result, expected in zip(results, job(np, A, B), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_a_residual_network_reads_as_much_in_its_last_layer_as_in_its_first(tmp_path):
    def network(xp, x, w, layers):
        for _ in range(layers):
            x = x + xp.tanh((x - x.mean(0)) @ w)
        return x

    x, w = unwritten(tmp_path / "x", (100_000, 1024)), unwritten(tmp_path / "w", (1024, 1024))
    plans = [ooc.explain(network(ooc, x, w, layers), memory="64MB") for layers in (4, 8, 12)]
    assert plans[2].bytes_read - plans[1].bytes_read == plans[1].bytes_read - plans[0].bytes_read
    assert plans[2].bytes_read < 12 * 3 * x.nbytes
    found = network(ooc, ooc.asarray(A), ooc.asarray(B / 200), 6).persist(memory="20kB")
    np.testing.assert_allclose(found, network(np, A, B / 200, 6), atol=1e-3)
