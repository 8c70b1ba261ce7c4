"""Tiles large enough for the CPU's fast route, BLAS."""

import math
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import zarr

import ooc
from ooc.kernel import Tile
from ooc.ops.products import blas, routes
from ooc.ops.products.matrices import Product
from ooc.scheduler.runtime import compiler, platforms
from tests.support.measuring import whole_numbers


@pytest.fixture
def gemm_calls(monkeypatch):
    """The arguments of each call of BLAS, which is used however few threads the tests give it."""
    if not blas._gemm(np.dtype("f4")):
        pytest.skip("NumPy's BLAS has no symbol that ooc knows")
    calls, gemm = [], blas._gemm
    monkeypatch.setattr(platforms, "features", lambda _: frozenset({"blas"}))
    monkeypatch.setattr(blas, "_gemm", lambda dtype: lambda *args: (calls.append(args), gemm(dtype)(*args)))
    monkeypatch.setattr(compiler, "KERNELS", compiler.KernelCache())
    with ooc.config(device="cpu"):
        yield calls


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spec", ["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ji"])
def test_ragged_products_in_every_layout(gemm_calls, stored, spec, dtype):
    sizes = {"i": 601, "j": 530, "k": 1100}
    a, b = (
        whole_numbers([sizes[x] for x in axes], dtype, seed) for seed, axes in enumerate(spec[:5].split(","))
    )
    product = ooc.einsum(spec, stored(a, (400, 400)), stored(b, (400, 400)))
    found = product.persist(memory=np.dtype(dtype).itemsize * 3 * 10**6).compute()
    np.testing.assert_array_equal(found, np.einsum(spec, a, b, optimize=True), strict=True)
    assert len(gemm_calls) > 1
    assert sum(math.prod(call[3:6]) for call in gemm_calls) == math.prod(sizes.values())


@pytest.mark.parametrize("memory", ["6MB", "9MB", "14MB"])
def test_ragged_tiles_with_several_axes_in_a_role(gemm_calls, stored, memory):
    a, b = whole_numbers((23, 37, 29, 41)), whole_numbers((29, 41, 301), seed=1)
    x, y = stored(a, (16, 20, 16, 25)), stored(b, (16, 25, 160))
    product = ooc.einsum("hikl,klj->hij", x, y)
    found = ooc.compute(product.max(0), ooc.einsum("hikl,hikl->hi", x, x), memory=memory)
    np.testing.assert_array_equal(found[0], np.tensordot(a, b).max(0))
    np.testing.assert_array_equal(found[1], (a * a).sum((2, 3)))
    assert len(gemm_calls) > 1


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("bik,bkj->bij", [(3, 260, 270), (3, 270, 280)]),
        ("ibk,jkb->ibj", [(260, 3, 270), (280, 270, 3)]),
        ("hikl,ljk->ihj", [(20, 15, 16, 17), (17, 280, 16)]),
    ],
)
def test_stacks_and_several_axes(gemm_calls, spec, shapes):
    a, b = (whole_numbers(shape, seed=seed) for seed, shape in enumerate(shapes))
    np.testing.assert_array_equal(ooc.einsum(spec, a, b).compute(), np.einsum(spec, a, b, optimize=True))
    assert gemm_calls


@pytest.mark.parametrize(("dtype", "spec"), [("f4", "ki,kj->ij"), ("f8", "ik,jk->ij"), ("i1", "ik,jk->ij")])
def test_a_matrix_times_its_transpose_needs_no_general_product(gemm_calls, stored, dtype, spec):
    a = whole_numbers((150, 7500), dtype)
    values = a.T if spec[0] == "k" else a
    x = stored(values, tuple(min(n, 2048) for n in values.shape))
    x = x.astype("f4") if dtype == "i1" else x
    product = ooc.einsum(spec, x, x)
    assert "matmul (blas)" in str(ooc.explain(product, memory="16MB"))
    np.testing.assert_array_equal(product.compute(memory="16MB"), a.astype(x.dtype) @ a.T, strict=True)
    assert not gemm_calls


def test_equal_operands_are_added_to_a_total_that_is_not_symmetric(gemm_calls, stored):
    a = whole_numbers((130, 8192))
    b = a.copy()
    b[-1, 4096] += 1
    product = stored(a, (130, 1024)) @ stored(b, (130, 1024)).T
    np.testing.assert_array_equal(product.compute(memory="8MB"), a @ b.T)
    assert 0 < sum(call[5] for call in gemm_calls) < 8192


@pytest.mark.parametrize("instructions", [set(), {"int8"}])
def test_bytes_take_the_route_with_the_better_rate(instructions):
    features = frozenset({"blas", *instructions})
    rates = platforms.rates_for("cpu", features)
    tile = Tile(((0, 2), (2, 1)), (np.dtype("i1"),) * 2, (2048, 2048, 1024), 2)
    for dtype in ("f4", "f8"):
        product = Product.of(tile, np.dtype(dtype))
        best = min(map(routes.named, ("int8", "blas")), key=lambda route: rates.seconds(route.work(product)))
        assert routes.choose(product, features, may_call_python=True).name == best.name


def test_instructions_that_xla_may_not_use_are_not_counted_on(monkeypatch):
    monkeypatch.setattr(platforms.Path, "read_text", lambda _: "avx2 avx512f avx_vnni avx512_vnni amx_bf16")
    for limit, left in (("AVX2", set()), ("avx512_vnni", {"int8"}), ("AMX", {"int8", "bfloat16"})):
        monkeypatch.setenv("XLA_FLAGS", f"--xla_cpu_max_isa={limit}")
        assert platforms.features.__wrapped__("cpu") - {"blas"} == left


def test_a_product_whose_tiles_hold_several_chunks(gemm_calls, tmp_path):
    a, b = whole_numbers((1100, 200)), whole_numbers((200, 900), seed=1)
    (ooc.asarray(a) @ b).store(tmp_path / "c.zarr", chunks=(128, 256), memory="16MB")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "c.zarr")[...], a @ b)
    assert max(call[3] for call in gemm_calls) >= 256


def test_products_that_share_a_kernel_keep_their_own_totals(gemm_calls):
    a, b = whole_numbers((300, 300)), whole_numbers((300, 300), "f2", seed=1)
    x, y = ooc.asarray(a), ooc.asarray(b)
    found = ooc.compute(x @ x.T, (x.T + 1) @ x - x @ y, y.T @ y)
    halves = (b.T.astype("f4") @ b).astype("f2")
    for ours, theirs in zip(found, (a @ a.T, (a.T + 1) @ a - a @ b, halves), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert len(gemm_calls) >= 3


def test_transposed_operands_are_not_copied(gemm_calls):
    a = whole_numbers((300, 310))
    np.testing.assert_array_equal((ooc.asarray(a).T @ ooc.asarray(a.T.copy()).T).compute(), a.T @ a)
    assert [call[1:3] for call in gemm_calls] == [(blas._TRANSPOSED, blas._TRANSPOSED)]


def test_ctrl_c_during_a_product_stays_ctrl_c(gemm_calls, monkeypatch):
    def slow_product(*_):
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(blas, "_gemm", lambda _: slow_product)
    with pytest.raises(KeyboardInterrupt):
        (ooc.asarray(whole_numbers((300, 300))) @ whole_numbers((300, 300), seed=1)).compute()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ooc-")]


FORKS = """
import os, threading, time
import numpy as np, ooc
from ooc.scheduler.runtime import platforms

def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)

platforms.features = lambda _: frozenset({"blas"})
a, tiny = ooc.asarray(np.ones((1500, 1500), "f4")), np.full((512, 512), 1e-40, "f4")
job = threading.Thread(target=lambda: [(a @ a).compute(device="cpu") for _ in range(3)])
job.start()
while job.is_alive():
    fork()
    time.sleep(0.02)
fork()
identity = np.eye(512, dtype="f4")
assert ((ooc.asarray(tiny) @ identity).compute(device="cpu") == tiny).all()
assert (tiny @ identity == tiny).all()
"""


def test_a_fork_neither_hangs_blas_nor_changes_numpys_subnormals(gemm_calls):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKS], check=True, timeout=120, env=environment)


@pytest.mark.parametrize("dtype", ["f4", "i1", "?", "c8", "f2"])
def test_stacks_of_tiny_matrices(dtype):
    a, b = whole_numbers((100, 3, 4), dtype), whole_numbers((100, 5, 4), dtype, seed=1)
    np.testing.assert_array_equal((ooc.asarray(a) @ ooc.asarray(b).mT).compute(), a @ b.mT, strict=True)
