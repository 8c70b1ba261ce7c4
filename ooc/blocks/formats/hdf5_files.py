"""Open an HDF5 file whoever else has it open, and say truly why if that fails."""

import contextlib
import ctypes
import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from ooc.blocks.extras import require
from ooc.blocks.io.blobs import BlobFile
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.places import LocalPlace, Place

MAGIC = b"\x89HDF\r\n\x1a\n"
# Within a process, HDF5 opens a file again only with the flags that it is already open with, and h5py does
# not say what those are. A file that another process is writing in SWMR mode needs that flag too.
_FLAGS: list[dict[str, Any]] = [
    {"locking": locking, "swmr": swmr}
    for locking, swmr in itertools.product((None, False, True, "best-effort"), (False, True))
]
# HDF5's words for a file that is open with other flags, or that a writer has marked as open.
_IN_USE = ("already open", "don't match", "doesn't match", "not the same")
# As the superblock names them.
_SPLITTING_DRIVERS = (b"NCSAfami", b"NCSAmult")
# From file systems without locks. The last is Lustre's ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
# In SWMR mode HDF5 takes a wrong checksum for a write in progress, and reads again after a pause that starts
# at a nanosecond and doubles. Its default of 100 attempts never ends on a damaged file. These take a second.
_SWMR_READ_ATTEMPTS = 30


def h5py_for(name: str) -> ModuleType:
    return require("h5py", "hdf5", f"Reading the HDF5 data {name}")


@contextlib.contextmanager
def opened(place: Place, sources: Sequence[Place] = ()) -> Iterator[Any]:
    """The file as an `h5py.File`, open for reading with flags that also open each of `sources`.

    HDF5 opens the sources of a virtual dataset with the flags of the file that holds it, and may give fill
    values for one that refuses them.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(place, LocalPlace):
            file = _open_local(place, sources)
        else:
            stream = BlobFile(stack.enter_context(place.open()))
            try:
                # The chunk cache stays on, or every row of a chunk would be a request.
                file = h5py_for(place.name).File(stream, "r")
            except OSError as error:
                raise _explained(place, error) from None
        stack.enter_context(file)
        try:
            yield file
        except (RuntimeError, KeyError) as error:
            # h5py raises the second for an object whose header it cannot read.
            if isinstance(error, KeyError) and "Unable to" not in str(error):
                raise
            raise MalformedError(f"{place.name} is a malformed HDF5 file: {error}") from None


def _open_local(place: Place, sources: Sequence[Place]) -> Any:
    failures = []
    for flags in _FLAGS:
        try:
            for tried in sources:
                _open_with(tried, **flags).close()
            tried = place
            return _open_with(place, **flags)
        except OSError as error:
            failures.append(_explained(tried, error))
            # A writer's lock must stand, as it may have data unwritten. A file that is being written in SWMR
            # mode may be shorter than its header says, and then opens only with that flag.
            growing = "truncated file" in str(error) and _is_marked_as_swmr(tried)
            if not (error.errno in _NO_LOCKS or is_in_use(error) or growing):
                raise failures[-1] from None
    raise failures[0]


def _open_with(place: Place, locking: bool | str | None, swmr: bool) -> Any:
    h5py = h5py_for(place.name)
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    # Each read takes a chunk once, so a chunk cache would only hold memory.
    unused, slots, _, preemption = access.get_cache()
    access.set_cache(unused, slots, 0, preemption)
    if locking is not None:
        access.set_file_locking(bool(locking), locking == "best-effort")
    if swmr:
        # h5py does not wrap this call, so it is looked up through a module that links to HDF5, which works
        # everywhere but on Windows. HDF5 is not safe for threads, hence h5py's lock.
        with contextlib.suppress(AttributeError), h5py.h5p.phil:
            limit = ctypes.CDLL(h5py.h5p.__file__).H5Pset_metadata_read_attempts
            limit(ctypes.c_int64(access.id), ctypes.c_uint(_SWMR_READ_ATTEMPTS))
    intent = h5py.h5f.ACC_RDONLY | (h5py.h5f.ACC_SWMR_READ if swmr else 0)
    return h5py.File(h5py.h5f.open(os.fsencode(place.address), intent, access))


def _is_marked_as_swmr(place: Place) -> bool:
    """In a superblock of version 3, bit 2 of the status flags stands for a writer in SWMR mode."""
    with place.open() as blob:
        start = blob.read(0, 12)
    return len(start) == 12 and start.startswith(MAGIC + b"\x03") and bool(start[11] & 4)


def check_length(place: Place, dataset: Any, name: str) -> None:
    """Raise if `dataset` reaches past the end of its file, where HDF5 would read zeros.

    HDF5 checks a file's length only when a process first opens it, and in SWMR mode not at all.
    """
    file = dataset.file
    if not isinstance(place, LocalPlace) or file.mode != "r" or file.driver not in ("sec2", "windows"):
        return
    suspect = file.swmr_mode or place.version().size < file.id.get_filesize()
    if not (suspect and dataset.id.get_storage_size()):
        return
    end = 0

    def note(chunk: Any) -> None:
        nonlocal end
        end = max(end, chunk.byte_offset + chunk.size)

    if dataset.chunks:
        dataset.id.chunk_iter(note)
    elif (offset := dataset.id.get_offset()) is not None:
        end = offset + dataset.id.get_storage_size()
    if (size := place.version().size) < end:
        raise MalformedError(
            f"{place.name} is truncated, or still being written: it has {size} bytes, and {name} needs {end}."
        )


def is_in_use(error: OSError) -> bool:
    return is_about_content(error) and any(words in str(error) for words in _IN_USE)


def in_use_error(name: str, error: OSError) -> BlockingIOError:
    return BlockingIOError(
        f"{name} is open elsewhere, in a way that keeps out readers: {error}. Close it there. If its writer "
        "has died, `h5clear -s` frees it."
    )


def _explained(place: Place, error: OSError) -> Exception:
    if is_in_use(error) or isinstance(error, BlockingIOError):
        return in_use_error(place.name, error)
    if not is_about_content(error):
        return error
    with place.open() as blob:
        start = blob.read(0, 1024)
    if any(driver in start for driver in _SPLITTING_DRIVERS):
        return ValueError(
            f"{place.name} is one part of an HDF5 file that is split over several. Open that with h5py and "
            "its driver, and pass the dataset to ooc.asarray."
        )
    return MalformedError(
        f"{place.name} is a truncated or malformed HDF5 file, or one that is still being written: {error}"
    )


def flush(file: Any) -> None:
    """If this process is writing `file`, through any handle, write out the values that HDF5 still holds."""
    if file.mode != "r":
        h5f = h5py_for(file.filename).h5f
        # Flushing a file leaves out the datasets that were opened through its other handles.
        for dataset in h5f.get_obj_ids(file.id, h5f.OBJ_DATASET):
            dataset.flush()
        file.flush()


def is_about_content(error: OSError) -> bool:
    """Whether HDF5 objects to the file, rather than the system or the network failing."""
    return error.errno is None and type(error) is OSError and not str(error).startswith("Could not")


def check_filters(dataset: Any, name: str) -> None:
    """Raise if `dataset` needs a filter that is not installed."""
    settings, h5z = dataset.id.get_create_plist(), h5py_for(name).h5z
    used = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
    if not all(map(h5z.filter_avail, used)):
        load_plugins()
    for number in itertools.filterfalse(h5z.filter_avail, used):
        raise ValueError(
            f"{name} is compressed with the HDF5 filter {number}, which is not installed. "
            "`pip install hdf5plugin` adds the common ones."
        )


def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401
