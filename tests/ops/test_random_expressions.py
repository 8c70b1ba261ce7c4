import os

import numpy as np
import pytest

import ooc
from tests.support.random_expressions import Program, within

# Set it to a range such as "100:2000" for a longer search.
SEEDS = range(*map(int, os.environ.get("EXPRESSION_SEEDS", "0:50").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_numpys_answers(seed, tmp_path):
    program = Program(seed, tmp_path)
    for _ in range(program.rng.integers(2, 9)):
        program.grow()
    wanted = [program.values[-1], *(program.pick(program.values) for _ in range(program.rng.integers(3)))]
    lazy = [x for _, x in wanted]
    memory = program.pick([3000, 6000, 12000, 40000])
    options = {"device_memory": 20000} if seed % 7 == 0 else {}

    if seed % 2:
        results = within(
            lambda m: ooc.compute(*lazy, memory=m, **options), memory + sum(x.nbytes for x in lazy)
        )
    else:
        targets = {tmp_path / f"out-{i}{program.pick(['.zarr', '.npy'])}": x for i, x in enumerate(lazy)}
        stored = within(lambda m: ooc.store(targets, memory=m, **options), memory)
        results = [x.compute() for x in stored.values()]

    for result, (expected, _) in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, expected, err_msg="\n".join(program.log), strict=True)
