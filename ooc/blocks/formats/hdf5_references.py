"""The other files that an HDF5 dataset depends on: through links, virtual datasets and external storage.

HDF5 follows all three by itself, but does not say which files it used. It takes a source that is missing
or short for fill values, and where it reads from a URL it takes every other file to be that same one. So
ooc follows links itself, and finds each source before HDF5 reads it.
"""

import contextlib
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ooc.blocks.boxes import Box, Shape, ceil_div, whole_box
from ooc.blocks.formats.hdf5_files import check_filters, check_length, flush, h5py_for, opened
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.places import LocalPlace, Place, Version, changed_error, check_unchanged, place_of
from ooc.errors import CorruptDataError

# HDF5's own limit on links in a row. Only a loop reaches it.
_MAX_DEPTH = 16


class MissingSourceError(CorruptDataError, FileNotFoundError):
    """A file or a dataset that an HDF5 file refers to is not there."""


class FoundFile(NamedTuple):
    """A file that HDF5 will find by name in each read, at the first of `candidates` that exists."""

    candidates: tuple[str, ...]
    place: Place
    is_hdf5: bool


class Dependencies:
    """The files that lead to a dataset or hold its values, as they were when it was opened."""

    def __init__(self, place: Place | None = None, file: Any = None) -> None:
        self.files: dict[str, tuple[Place, Version]] = {}
        # Each part of the dataset that comes from other files, with those.
        self._parts: list[tuple[Box, list[FoundFile]]] = []
        # The bytes of the largest chunk among the sources, which HDF5 decodes whole.
        self.source_chunk_bytes = 0
        if place is not None:
            self._add(place, file)

    def _add(self, place: Place, file: Any = None) -> None:
        if place.address not in self.files:
            if file is not None:
                flush(file)
            self.files[place.address] = place, place.version()

    def check(self) -> None:
        for place, version in self.files.values():
            check_unchanged(place, version)

    def fingerprint(self, meaning: object) -> str | None:
        prints = [place.fingerprint(meaning) for place, _ in self.files.values()]
        return None if None in prints else hashlib.sha256(repr(prints).encode()).hexdigest()

    def token(self) -> str:
        versions = [(address, version) for address, (_, version) in self.files.items()]
        return hashlib.sha256(ascii(versions).encode()).hexdigest()

    def paths(self) -> tuple[str, ...]:
        return tuple(path for place, _ in self.files.values() for path in place.paths())

    def sources_for(self, box: Box) -> list[Place]:
        """The HDF5 files that a read of `box` will open. Raises unless HDF5 would find each as it was."""
        sources = {}
        for part, lookups in self._parts:
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(part, box, strict=True)):
                for candidates, place, is_hdf5 in lookups:
                    check_unchanged(*self.files[place.address])
                    found = _first_file(candidates)
                    if found is None or found.address != place.address:
                        advice = (
                            "HDF5 looks for it from the working folder, which has changed. Open it again."
                        )
                        raise changed_error(place.name, advice=advice)
                    if is_hdf5:
                        sources[place.address] = place
        return list(sources.values())

    def follow(
        self,
        place: Place,
        group: Any,
        key: str,
        stack: contextlib.ExitStack,
        lookups: list[FoundFile] | None = None,
        depth: int = 0,
    ) -> tuple[Place, Any]:
        """The group or dataset at `key` below `group`, or None, with the place of the file that holds it.

        Files on the way stay open as long as `stack`, and are added to `lookups`.
        """
        h5py = h5py_for(place.name)
        if depth > _MAX_DEPTH:
            raise ValueError(f"The links to {key!r} in {place.name} go round in a loop. Correct them.")
        item = group.file["/"] if key.startswith("/") else group
        for part in key.split("/"):
            if part in ("", "."):
                continue
            link = item.get(part, getlink=True) if isinstance(item, h5py.Group) else None
            if link is None:
                return place, None
            if isinstance(link, h5py.SoftLink):
                place, item = self.follow(place, item, link.path, stack, lookups, depth + 1)
            elif isinstance(link, h5py.ExternalLink):
                owner = f"The link {part!r} in {place.name}"
                lookup = _look_up(link.filename, place, _prefixes("HDF5_EXT_PREFIX"), owner)
                place, item = self._enter(lookup, link.path, owner, stack, lookups, depth + 1)
            else:
                try:
                    item = item[part]
                except KeyError as error:
                    # The link is there, so it is the object's header that HDF5 could not read.
                    raise MalformedError(f"{part!r} in {place.name} is damaged: {error.args[0]}") from None
        return place, item

    def _enter(
        self,
        lookup: FoundFile,
        key: str,
        owner: str,
        stack: contextlib.ExitStack,
        lookups: list[FoundFile] | None,
        depth: int,
    ) -> tuple[Place, Any]:
        file = stack.enter_context(opened(lookup.place))
        self._add(lookup.place, file)
        if lookups is not None:
            lookups.append(lookup)
        place, item = self.follow(lookup.place, file, key, stack, lookups, depth)
        if item is None:
            raise MissingSourceError(f"{owner} refers to {key!r} in {lookup.place.name}, which is not there.")
        return place, item

    def add_sources(self, place: Place | None, dataset: Any, name: str) -> None:
        """Find the files that hold the values of `dataset`. `place` is its own, if it has one."""
        self._parts = [part for part in self._sources(place, dataset, name, 0) if part[1]]

    def _sources(
        self, place: Place | None, dataset: Any, name: str, depth: int
    ) -> Iterator[tuple[Box, list[FoundFile]]]:
        if depth > _MAX_DEPTH:
            raise ValueError(f"The virtual dataset {name} is its own source. Correct its mappings.")
        if place is not None:
            check_length(place, dataset, name)
        if dataset.external:
            _require_local(place, name)
            yield whole_box(dataset.shape), list(self._raw_files(dataset, name))
        if not dataset.is_virtual:
            return
        settings = dataset.id.get_create_plist()
        mappings = range(settings.get_virtual_count())
        # Even to ask for the shape may have HDF5 open the sources, so the refusal comes first.
        if any(settings.get_virtual_filename(number) != "." for number in mappings):
            _require_local(place, name)
        known: dict[tuple[str, str], tuple[Shape, list[FoundFile]]] = {}
        for number in mappings:
            for box, source in _mapped_parts(dataset, settings, number):
                if source not in known:
                    known[source] = self._source(place, dataset, *source, name, depth)
                shape, lookups = known[source]
                taken = _bounds(settings.get_virtual_srcspace(number)) or ()
                if any(side.stop > size for side, size in zip(taken, shape, strict=False)):
                    raise CorruptDataError(
                        f"The virtual dataset {name} reaches beyond its source {source[1]!r} in "
                        f"{source[0]!r}, whose shape is {shape}. That has shrunk, or is not yet complete."
                    )
                yield box, lookups

    def _source(
        self, place: Place | None, dataset: Any, filename: str, key: str, name: str, depth: int
    ) -> tuple[Shape, list[FoundFile]]:
        """The shape of one source of a virtual dataset, and the files that reading it opens."""
        owner, lookups = f"The virtual dataset {name}", list[FoundFile]()
        holder = place or _NOWHERE
        with contextlib.ExitStack() as stack:
            if filename == ".":
                found, item = self.follow(holder, dataset.file, key, stack, lookups)
            else:
                prefixes = [*_prefixes("HDF5_VDS_PREFIX"), *filter(None, [search_prefixes(dataset)[0]])]
                lookup = _look_up(filename, holder, prefixes, owner)
                found, item = self._enter(lookup, key, owner, stack, lookups, 0)
            if lookups:
                _require_local(place, name)
            if not isinstance(item, h5py_for(name).Dataset):
                raise MissingSourceError(f"{owner} refers to {key!r} in {found.name}, which is no dataset.")
            source_name = f"{key!r} in {found.name}"
            check_filters(item, source_name)
            if item.chunks:
                size = math.prod(item.chunks) * item.dtype.itemsize
                self.source_chunk_bytes = max(self.source_chunk_bytes, size)
            for _, further in self._sources(place and found, item, source_name, depth + 1):
                lookups += further
            return item.shape or (), list({lookup.candidates: lookup for lookup in lookups}.values())

    def _raw_files(self, dataset: Any, name: str) -> Iterator[FoundFile]:
        remaining = dataset.size * dataset.id.get_type().get_size()
        for filename, offset, size in dataset.external:
            if not (needed := min(size, remaining)):
                continue
            remaining -= needed
            path = os.path.join(search_prefixes(dataset)[1], filename)
            if (place := _first_file([path])) is None:
                raise MissingSourceError(
                    f"{name} keeps its values in {os.path.abspath(path)!r}, which does not exist. HDF5 looks "
                    "for such a file from the working folder, or from HDF5_EXTFILE_PREFIX if that is set."
                )
            self._add(place)
            if (found := self.files[place.address][1].size) < offset + needed:
                raise CorruptDataError(
                    f"{place.name} is truncated, or was never written in full: it has {found} bytes, and "
                    f"{name} needs {offset + needed}."
                )
            yield FoundFile((path,), place, is_hdf5=False)


# Stands for the place of a file that was opened from a Python stream.
_NOWHERE = LocalPlace("")


def search_prefixes(dataset: Any) -> tuple[str, str]:
    """The folders that `dataset` was told to search for its virtual sources and its external storage."""
    access = dataset.id.get_access_plist()
    return os.fsdecode(access.get_virtual_prefix()), os.fsdecode(access.get_efile_prefix())


def _require_local(place: Place | None, name: str) -> None:
    if not isinstance(place, LocalPlace):
        raise ValueError(
            f"{name} takes its values from other files, which HDF5 can reach only from a local file. "
            "Download them all and open the copy, or open the files that hold the values."
        )


def _prefixes(variable: str) -> list[str]:
    return list(filter(None, os.environ.get(variable, "").split(os.pathsep)))


def _first_file(candidates: Any) -> Place | None:
    return next((place_of(os.path.abspath(path)) for path in candidates if os.path.isfile(path)), None)


def _look_up(filename: str, holder: Place, prefixes: list[str], owner: str) -> FoundFile:
    """The file that `holder` calls `filename`, searched for in the order that `H5Lcreate_external` gives."""
    if holder is _NOWHERE:
        _require_local(None, owner)
    if not isinstance(holder, LocalPlace):
        parts = [part for part in filename.split("/") if part != "."]
        if not parts or {"", ".."} & set(parts):
            raise ValueError(
                f"{owner} refers to {filename!r}, which is not a file beside it or below it. Open that "
                "file by its own URL, or download both."
            )
        place = holder.parent().child("/".join(parts))
        try:
            place.version()
        except PermissionError:
            # A server that refuses may be hiding a sound file.
            raise
        except FileNotFoundError:
            raise MissingSourceError(f"{owner} refers to {place.name}, which does not exist.") from None
        return FoundFile((), place, is_hdf5=True)
    # An absolute name is tried as it is, and then as a bare name, in case the files have moved together.
    absolute = [filename] if os.path.isabs(filename) else []
    name = os.path.basename(filename) if absolute else filename
    beside = [os.path.dirname(path) for path in (holder.address, os.path.realpath(holder.address))]
    folders = [*prefixes, beside[0], "", beside[1]]
    candidates = (*absolute, *(os.path.join(folder, name) for folder in folders))
    if (found := _first_file(candidates)) is None:
        raise MissingSourceError(
            f"{owner} refers to the file {filename!r}, which does not exist. Restore it, there or in "
            f"{beside[0]!r}."
        )
    return FoundFile(candidates, found, is_hdf5=True)


def _bounds(space: Any) -> Box | None:
    """Of the selection in a dataspace; None unless that is a part with a fixed end."""
    h5s = h5py_for("a virtual dataset").h5s
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return None
    if space.is_regular_hyperslab() and h5s.UNLIMITED in itertools.chain(*space.get_regular_hyperslab()):
        return None
    return tuple(slice(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True))


def _mapped_parts(dataset: Any, settings: Any, number: int) -> Iterator[tuple[Box, tuple[str, str]]]:
    """The bounds of what one mapping of a virtual dataset fills, with the names of its file and dataset."""
    h5s, space = h5py_for(dataset.name).h5s, settings.get_virtual_vspace(number)
    patterns = settings.get_virtual_filename(number), settings.get_virtual_dsetname(number)

    def names(block: int) -> tuple[str, str]:
        file, key = (re.sub("%[%b]", lambda m: str(block) if m[0] == "%b" else "%", p) for p in patterns)
        return file, key

    if space.get_select_type() == h5s.SEL_NONE:
        return
    everything = tuple(slice(0, h5s.UNLIMITED) for _ in range(space.get_simple_extent_ndims()))
    if names(0) == names(1):
        yield _bounds(space) or everything, names(0)
    else:
        # With "%b" in a name, each block along the unlimited axis has a source of its own.
        start, stride, count, _ = space.get_regular_hyperslab()
        axis = count.index(h5s.UNLIMITED)
        for block in range(max(ceil_div(dataset.shape[axis] - start[axis], stride[axis]), 1)):
            first = start[axis] + block * stride[axis]
            yield (
                (*everything[:axis], slice(first, first + stride[axis]), *everything[axis + 1 :]),
                names(block),
            )
