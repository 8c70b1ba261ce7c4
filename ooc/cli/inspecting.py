"""The commands `info`, `verify` and `clean`, which compute nothing and so need no JAX."""

import argparse
import math
from typing import Any

from ooc.blocks.formats.collection import Collection
from ooc.blocks.formats.registry import recognise
from ooc.blocks.formats.zarr.reader import ZarrReader
from ooc.blocks.io.remote import is_url
from ooc.blocks.io.replies import without_secrets
from ooc.blocks.opening import locate, select
from ooc.blocks.reader import Reader
from ooc.blocks.verifying import verify
from ooc.blocks.workspaces.cleaning import clean
from ooc.cli.printing import Facts, error_text


def add_commands(subparsers: Any, output: argparse.ArgumentParser) -> None:
    for name, run, summary in (
        ("info", _info, "show the shape, type and layout of the arrays at a path"),
        ("verify", _verify, "read every chunk, and list the damaged ones"),
    ):
        parser = subparsers.add_parser(name, parents=[output], help=summary, description=summary)
        parser.add_argument("path", metavar="PATH", help="a file, a Zarr store or a URL")
        parser.add_argument("--key", help="one array or subgroup of a group or archive")
        parser.set_defaults(run=run)

    summary = "remove the unfinished outputs and spills of dead processes"
    parser = subparsers.add_parser("clean", parents=[output], help=summary, description=summary)
    parser.add_argument("folder", metavar="FOLDER", help="searched with its subfolders")
    parser.set_defaults(run=_clean)


def _info(args: argparse.Namespace) -> Facts:
    found = recognise(locate(args.path, args.key, None))
    if isinstance(found, Collection) and not (args.key and found.member(args.key)):
        keys = list(found.all_keys((args.key or "").strip("/")))
        if keys or not args.key:
            return {"path": _shown(args.path), "arrays": [_member(found, key) for key in keys]}
    return {
        "path": _shown(args.path),
        **({"key": args.key} if args.key else {}),
        **_facts(select(found, args.key)),
    }


def _member(collection: Collection, key: str) -> Facts:
    try:
        return {"key": key, **_facts(collection.select(key))}
    except (TypeError, ValueError, OSError) as error:
        # One array of text, or a damaged one, must not hide the others.
        return {"key": key, "unreadable": error_text(error)}


def _facts(reader: Reader) -> Facts:
    step = -1 if reader.transposed else 1
    sharding = reader.spec.sharding if isinstance(reader, ZarrReader) else None
    return {
        "shape": reader.shape[::step],
        "dtype": reader.dtype.name,
        "nbytes": math.prod(reader.shape) * reader.dtype.itemsize,
        "chunks": reader.chunk and reader.chunk[::step],
        "shards": sharding.shape if sharding else None,
        "order": "F" if reader.transposed else "C",
    }


def _verify(args: argparse.Namespace) -> Facts:
    verify(args.path, key=args.key)
    return {"path": _shown(args.path), "ok": True}


def _clean(args: argparse.Namespace) -> Facts:
    return {"folder": args.folder, "bytes_freed": clean(args.folder)}


def _shown(path: str) -> str:
    """A signed URL is a credential, and output is often pasted or logged."""
    return without_secrets(path) if is_url(path) else path
