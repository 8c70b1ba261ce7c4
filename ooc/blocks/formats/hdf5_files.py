"""Open an HDF5 file whoever else has it open, and say truly why if that fails."""

import contextlib
import errno
import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from ooc.blocks.extras import require
from ooc.blocks.io.limits import MalformedError
from ooc.blocks.io.places import BlobFile, LocalPlace, Place

# Within a process, HDF5 opens a file again only with the flags that it is already open with, and h5py does
# not say what those are. A file that another process is writing in SWMR mode needs that flag too.
_FLAGS = [
    {"locking": locking, "swmr": swmr}
    for locking, swmr in itertools.product((None, False, True, "best-effort"), (False, True))
]
# HDF5's words for a file that is open with other flags, or that a writer has marked as open.
_IN_USE = ("already open", "don't match", "doesn't match", "not the same")
# As the superblock names them.
_SPLITTING_DRIVERS = (b"NCSAfami", b"NCSAmult")
# From file systems without locks. The last is Lustre's ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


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
    h5py, failures = h5py_for(place.name), []
    for flags in _FLAGS:
        try:
            for tried in sources:
                h5py.File(tried.address, "r", **flags).close()
            tried = place
            # Each read takes a chunk once, so a chunk cache would only hold memory.
            return h5py.File(place.address, "r", rdcc_nbytes=0, **flags)
        except OSError as error:
            failures.append(_explained(tried, error))
            # A writer's lock must stand, as it may have data unwritten. And damage must not meet the SWMR
            # flag, under which HDF5 waits for a wrong checksum to come right. A file that is being written
            # in that mode may be shorter than its header says.
            if not (error.errno in _NO_LOCKS or is_in_use(error) or "truncated file" in str(error)):
                raise failures[-1] from None
    raise failures[0]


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
