"""The commands `grm`, `pca`, `score` and `gwas`.

They import `ooc.genomics` when they run, so that `ooc --help` loads neither JAX nor pandas.
"""

import argparse
import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import ooc
from ooc.blocks.io import durable, space
from ooc.blocks.transactions import commit
from ooc.cli.printing import Facts


def add_commands(subparsers: Any, common: argparse.ArgumentParser) -> None:
    def command(name: str, run: Callable[[argparse.Namespace], Facts], summary: str, files: str) -> Any:
        parser = subparsers.add_parser(
            name, parents=[common], help=summary, description=f"Write {files}: {summary}."
        )
        parser.add_argument(
            "genotypes",
            nargs="+",
            metavar="GENOTYPES",
            help="a PLINK set or VCF-Zarr store, or one per chromosome",
        )
        parser.add_argument(
            "-o", "--out", required=True, metavar="PREFIX", help="the start of the output files' paths"
        )
        parser.add_argument(
            "--dtype", choices=["float32", "float64"], default="float32", help="of the arithmetic"
        )
        parser.set_defaults(run=functools.partial(_with_plain_warnings, run))
        return parser

    grm = command("grm", _grm, "the genetic relationship matrix", "PREFIX.rel.bin and PREFIX.rel.id")
    pca = command("pca", _pca, "principal components of genotypes", "PREFIX.eigenvec and PREFIX.eigenval")
    score = command("score", _score, "polygenic scores", "PREFIX.sscore")
    gwas = command("gwas", _gwas, "regressions of phenotypes on each variant", "PREFIX.PHENOTYPE.glm.linear")
    pca.add_argument("-k", "--components", type=int, default=10, metavar="K", help="how many (default: 10)")
    score.add_argument("--weights", required=True, metavar="FILE", help="ids, alleles and weights")
    gwas.add_argument("--pheno", required=True, metavar="FILE", help="sample ids and phenotypes")
    gwas.add_argument("--covar", metavar="FILE", help="sample ids and covariates")
    for parser, default in ((grm, False), (pca, True), (score, True)):
        parser.add_argument("--freq", metavar="FILE", help="an .afreq file to take allele frequencies from")
        parser.add_argument(
            "--mean-impute",
            action=argparse.BooleanOptionalAction,
            default=default,
            help=f"let the mean stand for a missing call ({'on' if default else 'off'} unless you say)",
        )


def _with_plain_warnings(run: Callable[[argparse.Namespace], Facts], args: argparse.Namespace) -> Facts:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        return run(args)


def _reports() -> Any:
    return importlib.import_module("ooc.genomics.io.reports")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name, None) for name in ("memory", "device", "executor")}


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    own = {name: getattr(args, name) for name in ("dtype", "freq", "mean_impute") if hasattr(args, name)}
    return own | _options(args)


def _start(args: argparse.Namespace, *suffixes: str) -> tuple[Any, list[str]]:
    """The genotypes and the output paths, which are checked before any work."""
    paths = [f"{args.out}.{suffix}" for suffix in suffixes]
    _reports().check_targets(paths, args.overwrite)
    return ooc.genomics.open(args.genotypes), paths


def _finish(args: argparse.Namespace, gt: Any, paths: list[str], writers: list[Any], **facts: Any) -> Facts:
    files = _reports().write_files(dict(zip(paths, writers, strict=True)), args.overwrite)
    return {"samples": gt.shape[0], "variants": gt.shape[1], **facts, "files": files}


def _grm(args: argparse.Namespace) -> Facts:
    gt, paths = _start(args, "rel.bin", "rel.id")
    # The file, and the store that it is copied from.
    folder = os.path.dirname(os.path.realpath(paths[0]))
    need = space.Need(folder, repr(paths[0]), 2 * 4 * gt.shape[0] ** 2, 2)
    space.require_space([need.less([commit.work_folder(f"{os.path.realpath(paths[0])}.work.zarr")])])
    matrix, ids = ooc.genomics.grm(gt, **_settings(args)), gt.samples.filter(["FID", "IID"])
    # PLINK's file has no room for a checkpoint, so the long job goes to a store, which resumes.
    work = f"{paths[0]}.work.zarr"
    stored = matrix.astype("float32").store(work, overwrite=True, **_options(args))
    try:
        return _finish(
            args, gt, paths, [_reports().square(stored, _options(args)), _reports().tab_separated(ids)]
        )
    finally:
        durable.remove(work)


def _pca(args: argparse.Namespace) -> Facts:
    gt, paths = _start(args, "eigenvec", "eigenval")
    found = ooc.genomics.pca(gt, args.components, **_settings(args))
    vectors = found.samples.assign(**{f"PC{i}": column for i, column in enumerate(found.vectors.T, 1)})
    values = "".join(f"{value:g}\n" for value in found.values).encode()
    writers = [_reports().tab_separated(vectors), lambda file: file.write(values)]
    return _finish(args, gt, paths, writers, eigenvalues=[float(line) for line in values.split()])


def _score(args: argparse.Namespace) -> Facts:
    gt, paths = _start(args, "sscore")
    scores = ooc.genomics.score(gt, args.weights, **_settings(args))
    return _finish(args, gt, paths, [_reports().tab_separated(scores, missing="nan")], **scores.attrs)


def _gwas(args: argparse.Namespace) -> Facts:
    gt, _ = _start(args)
    names = importlib.import_module("ooc.genomics.io.phenotypes").column_names(args.pheno, "pheno")
    paths = [f"{args.out}.{_file_name(name)}.glm.linear" for name in names]
    if len({path.lower() for path in paths}) < len(paths):
        raise ValueError(f"Two phenotypes of {args.pheno!r} would get the same file name. Rename one.")
    _reports().check_targets(paths, args.overwrite)
    results = ooc.genomics.gwas(gt, args.pheno, args.covar, **_settings(args))
    return _finish(
        args, gt, paths, [_reports().tab_separated(results[name]) for name in names], phenotypes=names
    )


def _file_name(phenotype: str) -> str:
    return re.sub(r"[^\w.+-]", "_", phenotype)
