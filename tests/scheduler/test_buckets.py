"""Scattered look-ups take about two passes, and give NumPy's answer however they are dealt."""

import itertools

import numpy as np
import pytest
import zarr

import ooc
from ooc import graph
from ooc.blocks.workspaces.scratch import Scratch
from ooc.scheduler.reading import scattered
from ooc.scheduler.reading.fetch import fetched
from ooc.scheduler.reading.scattered import Dealing, PreparedGather
from tests.support.measuring import process_reads, stored, unwritten, whole_numbers

ZSTD = zarr.codecs.ZstdCodec()
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("axis", range(3))
def test_every_dealing_gives_numpys_answer(axis, tmp_path):
    values = RANDOM.standard_normal((13, 11, 7))
    length = values.shape[axis]
    lists = RANDOM.permutation(length), RANDOM.integers(-length, length, 300), np.full(9, 2)
    blocks = (4, 3, 2), (1, 11, 7), (13, 11, 7)
    for positions, block, segment in itertools.product(lists, blocks, (0, 1, 4, 256)):
        gather = graph.gather(graph.constant(values), graph.constant(positions), axis)
        dealing = Dealing(block, min(segment, len(positions)), 2, 2)
        node = PreparedGather(gather.operands, *gather.parameters(), dealing)
        expected = values.take(positions, axis)
        with scattered.prepared_inputs([node], Scratch(str(tmp_path))) as (ready,):
            for part in (slice(None), slice(1, -1), slice(None, None, -2)):
                found = fetched(ready, [range(size)[part] for size in node.shape])
                np.testing.assert_array_equal(found, expected[part, part, part])
    assert not list(tmp_path.iterdir())


def test_a_shuffle_of_compressed_rows_takes_two_passes(tmp_path):
    values, order = RANDOM.standard_normal((100_000, 32), np.float32), RANDOM.permutation(100_000)
    shuffled = stored(tmp_path / "x", values, (2000, 32), ZSTD)[order]
    plan = ooc.explain(shuffled, memory="3MB")
    with process_reads() as read:
        result = shuffled.store(tmp_path / "y", memory="3MB")
    assert "buckets" in str(plan) and plan.peak_memory <= plan.budget
    assert values.nbytes < plan.spill_bytes < 1.1 * values.nbytes
    assert 0.8 * plan.bytes_read < read() < 1.05 * plan.bytes_read < 2.2 * values.nbytes
    np.testing.assert_array_equal(result.compute(), values[order])


@pytest.mark.parametrize("compressors", [None, ZSTD])
@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((500_000_000, 32), (5000, 32)),
        ((128_000, 128_000), (1024, 1024)),
        ((10**6, 128, 128), (16, 128, 128)),
    ],
)
def test_a_shuffle_of_64_gb_plans_two_passes(shape, chunks, compressors, tmp_path):
    x = unwritten(tmp_path / "x", shape, chunks, compressors=compressors)
    order = unwritten(tmp_path / "order", shape[:1], (100_000,), "i8")
    plan = ooc.explain(x[order], memory="1GB")
    assert plan.bytes_read < 2.2 * x.nbytes and plan.bytes_written < 2.2 * x.nbytes
    assert plan.peak_memory <= plan.budget


def test_a_source_that_fits_is_read_once_and_nothing_is_dealt(tmp_path):
    table, ids = whole_numbers((2000, 16)), RANDOM.integers(0, 2000, 200_000)
    total = stored(tmp_path / "x", table, (100, 16), ZSTD)[ids].sum(0)
    plan = ooc.explain(total, memory="1MB")
    assert (plan.bytes_read, plan.spill_bytes) == (table.nbytes, 0)
    np.testing.assert_array_equal(total.compute(memory="1MB"), table[ids].sum(0))


def test_positions_that_stay_close_or_are_few_are_read_as_they_lie(tmp_path):
    x = unwritten(tmp_path / "x", (1_000_000, 32), (5000, 32), compressors=ZSTD)
    rows = np.arange(len(x))
    nearby = RANDOM.permuted(rows.reshape(-1, 500), axis=1).ravel()
    for positions in (rows[::-1], nearby, RANDOM.permutation(rows)[:100]):
        plan = ooc.explain(x[positions], memory="32MB")
        assert not plan.spill_bytes and plan.bytes_read < 2 * x.nbytes
    assert not ooc.explain(x[RANDOM.permutation(rows)][:100], memory="32MB").spill_bytes
    # Every 250th of these ascends.
    assert ooc.explain(x[rows.reshape(250, -1).T.ravel()], memory="32MB").spill_bytes


@pytest.mark.parametrize(
    "expression",
    [
        lambda x, p: (x * 2)[p][1000:-500, 3:],
        lambda x, p: x.cumsum(0)[(p * 7) % len(p)],
        lambda x, p: x.T[:, p.reshape(100, -1)].max(1),
        lambda x, p: x[p, p % 12] - x[p, 0].mean(),
    ],
)
def test_dealt_rows_join_other_work(expression, tmp_path):
    values, order = whole_numbers((20_000, 12), "f8"), RANDOM.permutation(20_000)
    lazy = expression(stored(tmp_path / "x", values, (250, 12), ZSTD), stored(tmp_path / "p", order, (1000,)))
    assert "buckets" in str(ooc.explain(lazy, memory="300kB"))
    result = lazy.store(tmp_path / "y", memory="300kB", scratch=tmp_path / "scratch")
    np.testing.assert_allclose(result.compute(), expression(values, order), atol=1e-12)


def test_a_position_out_of_bounds_is_refused_before_any_row_is_read(tmp_path):
    x, order = stored(tmp_path / "x", whole_numbers((20_000, 64)), (250, 64)), RANDOM.permutation(20_000)
    order[-1] = 20_000
    with process_reads() as read, pytest.raises(IndexError, match="20000 is out of bounds"):
        x[ooc.asarray(order)].store(tmp_path / "y", memory="1MB")
    assert read() < x.nbytes / 4
