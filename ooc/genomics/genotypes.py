"""Genotype calls with the tables that describe their rows and columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from ooc.array import Array


class Counts(NamedTuple):
    """For each variant."""

    missing: np.ndarray
    alt: np.ndarray
    founder_calls: np.ndarray
    founder_alt: np.ndarray


class Genotypes:
    r"""What `ooc.genomics.open` returns. `gt[samples, variants]` is a lazy subset.

    `calls` is the lazy samples x variants array: int8 counts of the ALT allele, -1 where missing. The
    DataFrames `samples` and `variants` describe its rows and its columns.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("g.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0x0F, 0x2B]))  # 0 0 2 2 and 0 1 1 2
        >>> _ = Path("g.fam").write_text("".join(f"f {name} 0 0 0 -9\n" for name in "abcd"))
        >>> _ = Path("g.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("g")
        >>> gt[["a", "d"], "rs2"].calls.tolist()
        [[0], [2]]
    """

    def __init__(self, calls: Array, samples: pd.DataFrame, variants: pd.DataFrame) -> None:
        self.calls = calls
        self.samples = samples.reset_index(drop=True)
        self.variants = variants.reset_index(drop=True)
        self._counts: Counts | None = None
        # Those among whom the counts were made; the table of samples may have been edited since.
        self._founders = np.empty(0, bool)

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of samples and of variants."""
        return self.calls.shape

    def __repr__(self) -> str:
        return f"<genotypes of {self.shape[0]} samples x {self.shape[1]} variants>"

    def __getitem__(self, key: Any) -> Genotypes:
        """A lazy subset. Each axis takes a slice, a mask, positions or ids, and no axis is dropped."""
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2:
            raise IndexError(f"Genotypes take two indices, gt[samples, variants], not {len(keys)}.")
        rows = _positions(keys[0], self.samples["IID"], "sample")
        columns = _positions(keys[1], self.variants["ID"], "variant")
        calls = taken(taken(self.calls, rows, 0), columns, 1)
        subset = Genotypes(calls, self.samples.iloc[rows], self.variants.iloc[columns])
        if self._counts is not None and np.array_equal(rows, np.arange(self.shape[0])):
            subset._counts = Counts(*(count[columns] for count in self._counts))
            subset._founders = self._founders
        return subset


def _positions(key: Any, ids: pd.Series, what: str) -> np.ndarray:
    everything = np.arange(len(ids))
    if isinstance(key, slice) or key is Ellipsis:
        return everything[key]
    if isinstance(key, set | frozenset):
        raise TypeError(f"The {what} index is a set, which has no order. Pass a list, or a mask from isin.")
    wanted = np.atleast_1d(np.asarray(key))
    if wanted.ndim != 1:
        raise IndexError(f"The {what} index has shape {wanted.shape}. Pass a vector.")
    if not wanted.size:
        return everything[:0]
    if wanted.dtype == object:
        # pandas leaves masks and positions as objects after map or fillna.
        wanted = pd.Series(wanted).infer_objects().to_numpy()
    if wanted.dtype.kind not in "OUT":
        try:
            return everything[wanted]
        except IndexError as error:
            raise IndexError(f"The {what} index does not fit {len(ids)} {what}s: {error}") from None
    repeated = ids.duplicated(keep=False).to_numpy()
    found = pd.Index(ids[~repeated]).get_indexer(wanted)
    if (found < 0).any():
        name = str(wanted[found < 0][0])
        raise KeyError(f"{(ids == name).sum()} {what}s have the id {name!r}, where one is needed.")
    return everything[~repeated][found]


def taken(x: Array, positions: np.ndarray, axis: int) -> Array:
    """`x` at `positions` along `axis`; as a slice where possible, which reads faster."""
    key: Any = positions
    if len(positions) and (np.diff(positions) == 1).all():
        key = slice(int(positions[0]), int(positions[-1]) + 1)
    return x[(slice(None),) * axis + (key,)]


def sample_ids(gt: Genotypes) -> pd.DataFrame:
    """The columns with which PLINK begins a table of samples."""
    return gt.samples[[name for name in ("FID", "IID") if name in gt.samples]]


def founders(gt: Genotypes) -> np.ndarray:
    if "PAT" not in gt.samples:
        return np.ones(len(gt.samples), bool)
    return ((gt.samples["PAT"] == "0") & (gt.samples["MAT"] == "0")).to_numpy()


def check(gt: Genotypes) -> None:
    if not isinstance(gt, Genotypes):
        raise TypeError(f"Expected genotypes, not a {type(gt).__name__}. Call ooc.genomics.open first.")
    if gt.shape != (len(gt.samples), len(gt.variants)):
        raise ValueError(
            f"gt.calls has shape {gt.shape}, but the tables have {len(gt.samples)} samples and "
            f"{len(gt.variants)} variants. Subset all three together, with gt[samples, variants]."
        )
    if 0 in gt.shape:
        raise ValueError(f"There is nothing to compute on {gt.shape[0]} samples x {gt.shape[1]} variants.")


def float_type(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype={np.dtype(dtype)} is not supported. Pass np.float32 or np.float64.")
    return np.dtype(dtype)
