"""Write PLINK's output files, whole or not at all."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np
import pandas as pd

from ooc.array import Array
from ooc.blocks.io import durable
from ooc.genomics.results import batch_bytes
from ooc.namespace.loops import ArrayRunner

Writer = Callable[[IO[bytes]], object]
_ROWS_AT_ONCE = 2**14


def check_targets(paths: Iterable[str], overwrite: bool) -> None:
    for path in paths:
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"The folder {folder!r} does not exist. Create it, or change --out.")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"The folder {folder!r} is not writable. Change --out.")
        if os.path.isdir(path):
            raise IsADirectoryError(f"{path!r} is a folder. Change --out.")
        if os.path.exists(path) and not overwrite:
            raise FileExistsError(
                f"{path!r} already exists. Pass --overwrite to replace it, or change --out."
            )


def write_files(writers: Mapping[str, Writer], overwrite: bool) -> list[str]:
    """Write every file aside, and only then move them into place."""
    check_targets(writers, overwrite)
    targets = [os.path.realpath(path) for path in writers]
    drafts = [f"{target}.{secrets.token_hex(4)}.partial" for target in targets]
    try:
        for draft, write in zip(drafts, writers.values(), strict=True):
            with open(draft, "xb") as file:
                write(file)
        durable.sync_paths(drafts)
        check_targets(writers, overwrite)
    except BaseException:
        for draft in drafts:
            durable.remove(draft)
        raise
    # The files belong together, so a kill between two moves must not leave an old one beside a new. From here
    # on the drafts may be the only copy, so a failure leaves them, and its error names the one at fault.
    for target in targets[1:]:
        durable.remove(target)
    for draft, target in zip(drafts, targets, strict=True):
        os.replace(draft, target)
    durable.sync_paths(list({os.path.dirname(target) for target in targets}))
    return list(writers)


def tab_separated(frame: pd.DataFrame, *, header: bool = True, missing: str = "NA") -> Writer:
    """Tab-separated text, with PLINK's six significant digits."""

    def fields(column: pd.Series) -> list[str]:
        if column.dtype.kind == "f":
            return [missing if x != x else f"{x:g}" for x in column.tolist()]
        return list(map(str, column.tolist()))

    def write(file: IO[bytes]) -> None:
        if header:
            file.write(("#" + "\t".join(frame.columns) + "\n").encode())
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            columns = (fields(column) for _, column in frame.iloc[start : start + _ROWS_AT_ONCE].items())
            file.write("".join("\t".join(row) + "\n" for row in zip(*columns, strict=True)).encode())

    return write


def square(matrix: Array, options: Mapping[str, Any]) -> Writer:
    """PLINK's `square bin4`: little-endian float32 with no header."""

    def write(file: IO[bytes]) -> None:
        runner = ArrayRunner("Writing the matrix", options)
        for _, rows in runner.in_c_order(matrix.astype(np.float32)._node, batch_bytes(runner) // 4):
            file.write(np.ascontiguousarray(rows, "<f4").data)

    return write
