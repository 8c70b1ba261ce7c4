"""Random programs that run alike on NumPy and on ooc, over inputs in random layouts."""

import math
import re

import numpy as np
import zarr

import ooc


def within(job, memory):
    """Run `job`, with the budget that the refusal names if `memory` is too small."""
    try:
        return job(memory)
    except ooc.MemoryBudgetError as error:
        return job(re.search(r'Pass memory="(.*?)"', str(error)).group(1))


class Program:
    """A growing list of values, each as NumPy computed it and as a lazy array."""

    def __init__(self, seed, folder):
        self.rng, self.folder = np.random.default_rng(seed), folder
        self.lengths = [1, *self.rng.integers(2, 24, 3).tolist()]
        self.values, self.log, self.files = [], [], 0
        self.values.append(self.leaf(self.shape(self.pick([1, 2, 2, 2, 3]))))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, ndim):
        return tuple(self.pick(self.lengths[self.rng.random() > 0.15 :]) for _ in range(ndim))

    def leaf(self, shape):
        # Small whole numbers, so that every order of summation gives the same answer.
        x = self.rng.integers(-3, 4, shape).astype(self.pick(["f8", "f8", "i8", "i1", "f4"]))
        self.files += 1
        path = self.folder / f"input-{self.files}"
        layout = self.pick(["memory", "npy", "fortran", "raw", "raw", "zstd"]) if shape else "memory"
        self.log.append(f"leaf {shape} {x.dtype} {layout}")
        if layout == "memory":
            lazy = ooc.asarray(x)
        elif layout in ("npy", "fortran"):
            np.save(path.with_suffix(".npy"), np.asfortranarray(x) if layout == "fortran" else x)
            lazy = ooc.open(path.with_suffix(".npy"))
        else:
            chunks = tuple(int(self.rng.integers(min(3, max(n, 1)), 9)) for n in shape)
            zarr.create_array(path, data=x, chunks=chunks, compressors="auto" if layout == "zstd" else None)
            lazy = ooc.open(path)
        return x.astype("f8"), lazy.astype("f8")

    def partner(self, shape):
        known = [value for value in self.values if value[0].shape == shape]
        return self.pick(known) if known and self.rng.random() < 0.7 else self.leaf(shape)

    def grow(self):
        x = self.values[-1] if self.rng.random() < 0.7 else self.pick(self.values)
        name = self.pick(["unary", "binary", "binary", *(_NEED_AXES if x[0].ndim and x[0].size else [])])
        function, *others = getattr(self, name)(x[0])
        expected = np.asarray(function(np, x[0], *(other[0] for other in others)))
        if expected.size <= 6000 and expected.ndim <= 4 and np.abs(expected).max(initial=0) < 1e9:
            parameters = [cell.cell_contents for cell in function.__closure__ or ()]
            self.log.append(f"{name} {parameters} {x[0].shape} -> {expected.shape}")
            self.values.append((expected, function(ooc, x[1], *(other[1] for other in others))))

    def unary(self, x):
        return [
            self.pick([lambda xp, x: x + 1, lambda xp, x: abs(x), lambda xp, x: xp.where(x > 0, x, -2.0)])
        ]

    def binary(self, x):
        shape = tuple(n if self.rng.random() < 0.8 else 1 for n in x.shape[self.pick([0, 0, 1]) :])
        name = self.pick(["add", "subtract", "multiply", "maximum"])
        return lambda xp, x, y: getattr(xp, name)(x, y), self.partner(shape)

    def product(self, x):
        other = self.partner((x.shape[-1], *self.shape(self.pick([0, 1, 1]))))
        return lambda xp, x, y: x @ y, other

    def gram(self, x):
        if x.ndim < 2:
            return [lambda xp, x: x[:, None] * x]
        return [self.pick([lambda xp, x: x @ x.mT, lambda xp, x: x.mT @ x])]

    def reduce(self, x):
        axis = tuple(np.flatnonzero(self.rng.random(x.ndim) < 0.5).tolist()) or None
        name, keep = self.pick(["sum", "sum", "max", "min"]), bool(self.rng.integers(2))
        return [lambda xp, x: getattr(xp, name)(x, axis=axis, keepdims=keep)]

    def centre(self, x):
        axis = int(self.rng.integers(x.ndim))
        return [lambda xp, x: x - x.max(axis, keepdims=True)]

    def along(self, x):
        axis, name = int(self.rng.integers(x.ndim)), self.pick(["cumsum", "sort", "argmax"])
        return [lambda xp, x: getattr(xp, name)(x, axis=axis).astype("f8")]

    def transpose(self, x):
        order = tuple(self.rng.permutation(x.ndim).tolist())
        return [lambda xp, x: x.transpose(order)]

    def cut(self, x):
        def side(n):
            low, high = sorted(self.rng.integers(0, n + 1, 2).tolist())
            choices = [
                slice(None),
                slice(low, high + 1),
                slice(high, None, -1),
                slice(low % 3, None, 3),
                low % n,
            ]
            return self.pick(choices)

        key = tuple(map(side, x.shape))
        return [lambda xp, x: x[key]]

    def take(self, x):
        axis = int(self.rng.integers(x.ndim))
        positions = self.rng.integers(-x.shape[axis], x.shape[axis], self.pick(self.lengths))
        if self.rng.random() < 0.5:
            positions = np.unique(positions % x.shape[axis])
        if self.rng.random() < 0.3:
            return [lambda xp, x: xp.take(x, xp.asarray(positions - 1) + 1, axis=axis)]
        return [lambda xp, x: xp.take(x, positions, axis=axis)]

    def reshape(self, x):
        shape, left = [], x.size
        for _ in range(self.rng.integers(3)):
            shape.append(self.pick([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        assert math.prod(shape) * left == x.size
        return [lambda xp, x: x.reshape(*shape, left)]

    def diagonal(self, x):
        return [lambda xp, x: xp.diagonal(x) if x.ndim > 1 else xp.broadcast_to(x, (3, len(x)))]

    def join(self, x):
        axis = int(self.rng.integers(x.ndim))
        name = self.pick(["concatenate", "stack"])
        return lambda xp, x, y: getattr(xp, name)([x, y, x], axis=axis), self.partner(x.shape)

    def shifts(self, x):
        """The sum of slices that differ a little in where they start."""
        sides = []
        for n in x.shape:
            step, halo = self.pick([1, 1, 1, 2, -1]), min(self.pick([0, 1, 2, 3]), n - 1)
            sides.append([(slice(i, n - halo + i), step) for i in range(halo + 1)])
        terms = [tuple(zip(*map(self.pick, sides), strict=True)) for _ in range(self.pick([2, 3, 5]))]
        keys = [(box, tuple(slice(None, None, step) for step in steps)) for box, steps in terms]
        return [lambda xp, x: sum(x[box][steps] * (i + 1) for i, (box, steps) in enumerate(keys))]

    def rolls(self, x):
        moves = [(self.pick([-2, -1, 1, 2, 7]), int(self.rng.integers(x.ndim))) for _ in range(3)]
        return [
            self.pick(
                [
                    lambda xp, x: sum(xp.roll(x, *move) for move in moves) - 2 * x,
                    lambda xp, x: xp.roll(xp.roll(x, *moves[0]), *moves[1]) - xp.roll(x, *moves[2]),
                    lambda xp, x: xp.roll(x, *moves[0]),
                ]
            )
        ]

    def pad(self, x):
        """A stencil that keeps its shape."""
        mode = self.pick(["constant", "edge", "reflect", "wrap"])
        widths = self.rng.integers(0, 3, (x.ndim, 2)).tolist()
        keys = [
            tuple(
                slice(i := self.pick(range(sum(w) + 1)), i + n) for n, w in zip(x.shape, widths, strict=True)
            )
            for _ in range(3)
        ]
        return [lambda xp, x: sum(xp.pad(x, widths, mode)[key] for key in keys) - 2 * x]

    def relax(self, x):
        """A stencil that is assigned to the inside of the array."""
        inside = tuple(slice(1, -1) if n > 2 else slice(None) for n in x.shape)
        keys = [
            tuple(self.pick([slice(2, None), slice(-2), side]) if side.start else side for side in inside)
            for _ in range(2)
        ]

        def relaxed(xp, x):
            result = x.copy()
            result[inside] = x[keys[0]] - 2 * x[keys[1]]
            return result

        return [relaxed]


_NEED_AXES = [
    *("product", "product", "gram", "reduce", "reduce", "centre", "along"),
    *("transpose", "cut", "take", "reshape", "diagonal", "join"),
    *("shifts", "rolls", "pad", "relax"),
]
