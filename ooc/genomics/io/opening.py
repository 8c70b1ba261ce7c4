"""Open PLINK file sets and VCF-Zarr stores as genotypes."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import zarr

import ooc
from ooc.array import Array
from ooc.blocks.formats.bed import companion, records
from ooc.blocks.io.places import Place, RemotePlace, place_of
from ooc.blocks.io.remote import is_url
from ooc.genomics.genotypes import Genotypes
from ooc.options import resolve

Path = str | os.PathLike[str]
# VCF-Zarr pads a haploid call with this.
_NO_ALLELE = -2


class _Part(NamedTuple):
    name: str
    # Samples x variants counts, or samples x variants x ploidy allele indices.
    data: Array
    samples: pd.DataFrame
    variants: pd.DataFrame


def open(paths: Path | Iterable[Path], *, storage_options: Mapping[str, Any] | None = None) -> Genotypes:
    r"""Open a PLINK 1 set or a VCF-Zarr store; or several, joined along variants.

    The samples and variants are read now, and the calls when a job needs them.

    Args:
        paths: A PLINK set, by its prefix or any of its three files, or a VCF-Zarr store; a path or a URL.
            A list, such as one set for each chromosome, needs the same samples in the same order in each.
        storage_options: The credentials and endpoint of an object store.

    Returns:
        The genotypes: the lazy array `calls` (samples x variants, int8 counts of ALT, -1 where missing),
        and the DataFrames `samples` and `variants`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("study.bed").write_bytes(bytes([0x6C, 0x1B, 1, 0b1100, 0b0110]))
        >>> _ = Path("study.fam").write_text("f ann 0 0 2 -9\nf bob 0 0 1 -9\n")
        >>> _ = Path("study.bim").write_text("1 rs1 0 100 A G\n1 rs2 0 200 C T\n")
        >>> gt = ooc.genomics.open("study")
        >>> gt.samples["IID"].tolist(), gt.calls.compute().tolist()
        (['ann', 'bob'], [[2, 1], [0, -1]])
    """
    storage_options = resolve({"storage_options": storage_options}).storage_options
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not names:
        raise ValueError("ooc.genomics.open got no path. If they came from a pattern, it matched no file.")
    parts = [_open_part(name, storage_options) for name in names]
    for i, part in enumerate(parts[1:], 1):
        _require_same_samples(parts[0], part)
        if twin := next((other for other in parts[:i] if other.name == part.name), None):
            raise ValueError(f"{twin.name} is listed twice, so its variants would count twice.")
    if len({part.data.shape[2:] for part in parts}) == 1:
        # Joined before decoding, since computed parts would have to be written out first.
        calls = _alt_counts(ooc.concatenate([part.data for part in parts], axis=1))
    else:
        calls = ooc.concatenate([_alt_counts(part.data) for part in parts], axis=1)
    return Genotypes(calls, parts[0].samples, pd.concat([part.variants for part in parts]))


def _open_part(path: str, storage_options: Mapping[str, Any] | None) -> _Part:
    stem, suffix = os.path.splitext(path)
    beds = [path] if suffix.lower() == ".bed" else [f"{path}.bed", f"{path}.BED"]
    if suffix.lower() in (".bim", ".fam"):
        beds.append(f"{stem}.bed")
    for bed in beds:
        place = place_of(bed, storage_options)
        try:
            place.version()
        except (FileNotFoundError, NotADirectoryError):
            continue
        calls = ooc.open(bed, storage_options=storage_options)
        return _Part(
            place.name, calls, _read_fam(companion(place, "fam")), _read_bim(companion(place, "bim"))
        )
    if path.lower().endswith((".vcf", ".vcf.gz", ".bcf", ".pgen", ".bgen", ".ped")):
        raise ValueError(f"{path!r} is not a .bed set or a VCF-Zarr store. Convert it: plink2 --make-bed.")
    if not is_url(path) and not os.path.exists(os.path.expanduser(path)):
        raise FileNotFoundError(f"There is no PLINK set or VCF-Zarr store {path!r}: {beds[0]!r} is absent.")
    return _open_vcz(path, storage_options)


def _even_records(place: Place) -> tuple[list[int], list[list[str]]]:
    """The line numbers and the fields of a .fam or .bim, whose records must all be equally long."""
    numbers: list[int] = []
    rows: list[list[str]] = []
    for number, fields in records(place):
        if rows and len(fields) != len(rows[0]):
            raise ValueError(
                f"{place.name}, line {number}: found {len(fields)} columns, where a record has "
                f"{len(rows[0])}. Correct that line."
            )
        numbers.append(number)
        rows.append(fields)
    return numbers, rows


def _read_fam(place: Place) -> pd.DataFrame:
    numbers, rows = _even_records(place)
    names = ["FID", "IID", "PAT", "MAT", "SEX", "PHENO1"]
    samples = pd.DataFrame([[*fields, "-9"][:6] for fields in rows], columns=names, dtype=str)
    # pandas writes the codes of a column that had a gap as floats, and only "0" marks a founder.
    samples[["PAT", "MAT"]] = samples[["PAT", "MAT"]].replace("0.0", "0")
    codes = {"1": 1, "1.0": 1, "M": 1, "2": 2, "2.0": 2, "F": 2}
    samples["SEX"] = np.array([codes.get(sex.upper(), 0) for sex in samples["SEX"]], np.int8)
    values = pd.to_numeric(samples["PHENO1"], errors="coerce").astype(float)
    # Words are PLINK 2's categories or spell a gap, but what begins like a number was meant as one.
    unread = samples["PHENO1"][values.isna()]
    if len(unread := unread[unread.str.match("[-+\u2212]?[.,]?[0-9]")]):
        warnings.warn(
            f"{place.name}, line {numbers[unread.index[0]]}: the phenotype {unread.iloc[0]!r} is not a "
            f"number. It counts as missing, in {len(unread)} samples in all. Write numbers with a decimal "
            "point and no separator.",
            stacklevel=2,
        )
    values = values.mask(values == -9)
    # Among the codes for controls and cases, 0 is missing too.
    samples["PHENO1"] = values.mask(values == 0) if values.dropna().isin([0, 1, 2]).all() else values
    return samples


def _read_bim(place: Place) -> pd.DataFrame:
    numbers, rows = _even_records(place)
    width = len(rows[0]) if rows else 6
    if width > 6:
        raise ValueError(f"{place.name}, line {numbers[0]}: found {width} columns, where a record has 6.")
    cells = np.array(rows, object).reshape(-1, width)
    try:
        positions = cells[:, -3].astype(np.int64)
    except ValueError:
        # R writes 100000 as 1e+05.
        positions = pd.to_numeric(cells[:, -3], errors="coerce").astype(float)
        if len(bad := np.flatnonzero(positions != np.round(positions))):
            raise ValueError(
                f"{place.name}, line {numbers[bad[0]]}: the position {cells[bad[0], -3]!r} is not a "
                "whole number."
            ) from None
    # pandas writes chromosome 1 as 1.0 if the column had a gap.
    chromosomes = [name.removesuffix(".0") if name[:-2].isdigit() else name for name in cells[:, 0]]
    return _variant_table(chromosomes, positions, cells[:, 1], cells[:, -1], cells[:, -2])


def _variant_table(chrom: Any, positions: np.ndarray, ids: Any, ref: Any, alt: Any) -> pd.DataFrame:
    variants = pd.DataFrame({"CHROM": chrom, "ID": ids, "REF": ref, "ALT": alt}, dtype=str)
    variants.insert(1, "POS", positions.astype(np.int64))
    return variants


def _open_vcz(path: str, storage_options: Mapping[str, Any] | None) -> _Part:
    place = place_of(path, storage_options)
    try:
        alleles = ooc.open(path, key="call_genotype", storage_options=storage_options)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{place.name} is not a PLINK set or a VCF-Zarr store: {error}") from error
    if alleles.ndim != 3 or alleles.shape[2] not in (1, 2):
        raise ValueError(
            f"call_genotype in {place.name} has shape {alleles.shape}. Only haploid and diploid calls, "
            "variants x samples x ploidy, are supported."
        )
    with contextlib.ExitStack() as stack:
        store: Any = place.address
        inner = None
        if isinstance(place, RemotePlace):
            if path.lower().endswith(".zip"):
                raise ValueError(
                    f"{place.name} is a zipped store behind a URL. Download it, or unpack it there."
                )
            store, inner = zarr.storage.ObjectStore(place.remote._store(), read_only=True), place.remote.key
        elif os.path.isfile(store):
            store = stack.enter_context(zarr.storage.ZipStore(store, mode="r"))
        group: Any = zarr.open_group(store, path=inner, mode="r")

        def read(key: str) -> np.ndarray:
            if key not in group:
                raise ValueError(f"{place.name} lacks the array {key!r}, which VCF-Zarr requires.")
            values = group[key][...]
            return np.char.decode(values) if values.dtype.kind == "S" else values

        names = read("variant_allele").tolist()
        variants = _variant_table(
            read("contig_id")[read("variant_contig")].tolist(),
            read("variant_position"),
            read("variant_id").tolist() if "variant_id" in group else ["."] * len(names),
            [row[0] for row in names],
            [",".join(filter(None, row[1:])) or "." for row in names],
        )
        samples = pd.DataFrame({"IID": read("sample_id").tolist()}, dtype=str)
    if alleles.shape[:2] != (len(variants), len(samples)):
        raise ValueError(
            f"{place.name} lists {len(variants)} variants and {len(samples)} samples, but its "
            f"call_genotype has shape {alleles.shape}."
        )
    return _Part(place.name, ooc.swapaxes(alleles, 0, 1), samples, variants)


def _alt_counts(data: Array) -> Array:
    """Any allele but REF counts as ALT, a haploid call counts twice, and half a call is missing."""
    if data.ndim == 2:
        return data
    first, second = data[:, :, 0], data[:, :, -1]
    second = ooc.where(second == _NO_ALLELE, first, second)
    count = (first > 0).astype(np.int8) + (second > 0).astype(np.int8)
    return ooc.where((first < 0) | (second < 0), np.int8(-1), count)


def _require_same_samples(first: _Part, other: _Part) -> None:
    names = [name for name in ("FID", "IID") if name in first.samples and name in other.samples]
    ours, theirs = (part.samples[names].to_numpy() for part in (first, other))
    if len(ours) != len(theirs):
        cause = f"they have {len(ours)} and {len(theirs)} samples"
    elif len(differing := np.flatnonzero((ours != theirs).any(1))):
        row = differing[0]
        cause = (
            f"sample {row + 1} is {' '.join(ours[row])!r} in one and {' '.join(theirs[row])!r} in the other"
        )
    else:
        return
    raise ValueError(
        f"{first.name} and {other.name} cannot be joined: {cause}. Both need the same samples in one order."
    )
