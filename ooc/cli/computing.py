"""The commands `matmul` and `convert`, which each store one array."""

from __future__ import annotations

import argparse
import importlib
import re
import time
from typing import Any

import numpy as np

import ooc
from ooc.blocks.dtypes import SUPPORTED
from ooc.cli.printing import Facts

_TARGET = "a Zarr store, or a file ending in .npy"


def add_commands(subparsers: Any, common: argparse.ArgumentParser) -> None:
    summary = "multiply two stored matrices"
    matmul = subparsers.add_parser("matmul", parents=[common], help=summary, description=summary)
    for name, side in (("a", "left"), ("b", "right")):
        shown = name.upper()
        matmul.add_argument(name, metavar=shown, help=f"the {side} operand: a file, a Zarr store or a URL")
        matmul.add_argument(f"--transpose-{name}", action="store_true", help=f"swap {shown}'s last two axes")
        matmul.add_argument(f"--key-{name}", metavar="KEY", help=f"which array, if {shown} holds several")
    matmul.add_argument("out", metavar="OUT", help=_TARGET)
    matmul.set_defaults(run=_matmul)

    summary = "copy an array into another format, layout or type"
    convert = subparsers.add_parser("convert", parents=[common], help=summary, description=summary)
    convert.add_argument("source", metavar="IN", help="a file, a Zarr store or a URL")
    convert.add_argument("out", metavar="OUT", help=_TARGET)
    convert.add_argument("--key", help="which array, if IN holds several")
    convert.set_defaults(run=_convert)

    for parser, meaning in ((matmul, "the type to multiply in"), (convert, "the type to convert to")):
        parser.add_argument("--explain", action="store_true", help="print the plan, and write nothing")
        result = parser.add_argument_group("the result")
        result.add_argument("--dtype", type=_dtype, help=f"{meaning}, such as float32")
        result.add_argument("--chunks", type=_sides, metavar="SIDES", help="such as 1024,1024")
        result.add_argument("--shards", type=_sides, metavar="SIDES", help="multiples of the chunks' sides")
        result.add_argument("--compressor", metavar="NAME", help="zstd, blosc, gzip, lz4 or none (default)")
        result.add_argument(
            "--dimension-names", type=_names, metavar="NAMES", help="one for each axis, such as time,place"
        )


def _dtype(text: str) -> np.dtype:
    try:
        if np.dtype(text) in SUPPORTED:
            return np.dtype(text)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(d.name for d in SUPPORTED)}")


def _sides(text: str) -> int | tuple[int, ...]:
    try:
        sides = tuple(int(side) for side in re.split(r"\s*[,xX]\s*|\s+", text.strip("()[], ")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1024,1024") from None
    return sides[0] if len(sides) == 1 else sides


def _names(text: str) -> list[str | None]:
    return [name.strip() or None for name in text.split(",")]


def _matmul(args: argparse.Namespace) -> Facts:
    a = _operand(args.a, args.key_a, "--key-a", args.transpose_a)
    b = _operand(args.b, args.key_b, "--key-b", args.transpose_b)
    return _store(ooc.matmul(a, b, dtype=args.dtype), args)


def _operand(path: str, key: str | None, flag: str, transpose: bool) -> ooc.Array:
    try:
        x = ooc.open(path, key=key)
    except ValueError as error:
        if " key=" not in str(error):
            raise
        raise ValueError(
            re.sub(r" key=(?=:)", f" {flag}", str(error)).replace(" key=", f" {flag} ")
        ) from error
    return x.mT if transpose and x.ndim > 1 else x


def _convert(args: argparse.Namespace) -> Facts:
    x = ooc.open(args.source, key=args.key)
    if args.dtype is None:
        return _store(x, args)
    if x.dtype.kind == "c" and args.dtype.kind != "c":
        raise TypeError(
            f"{args.source!r} is complex, and --dtype {args.dtype} would drop its imaginary part. "
            "Choose complex64 or complex128."
        )
    return _store(x.astype(args.dtype), args)


def _store(x: ooc.Array, args: argparse.Namespace) -> Facts:
    layout = {"chunks": args.chunks, "shards": args.shards, "compressor": args.compressor}
    facts = {"path": args.out, "shape": x.shape, "dtype": x.dtype.name, "nbytes": x.nbytes}
    if args.explain:
        # Imported now, because the planner brings JAX with it.
        return facts | importlib.import_module("ooc.cli.explaining").explain(x, args.out, **layout)
    start = time.perf_counter()
    stored = x.store(args.out, overwrite=args.overwrite, dimension_names=args.dimension_names, **layout)
    return facts | {"chunks": stored.chunks, "seconds": round(time.perf_counter() - start, 3)}
