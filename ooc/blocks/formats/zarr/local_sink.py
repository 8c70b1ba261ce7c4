"""Write a Zarr array into a local folder."""

import itertools
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from ooc.blocks.boxes import Shape
from ooc.blocks.formats.zarr.encoding import Encoding
from ooc.blocks.formats.zarr.metadata import METADATA, json_bytes
from ooc.blocks.formats.zarr.reader import zarr_reader
from ooc.blocks.io import direct_writes, durable
from ooc.blocks.io.checksums import CHECKSUM_BYTES, checksum_bytes
from ooc.blocks.io.ledger import PARTIAL, LocalSink, Record, ledger_marks
from ooc.blocks.reader import Reader
from ooc.errors import CorruptDataError

# No checksum has this value.
_NO_ZEROS = 2**32


class ZarrSink(LocalSink):
    """The folder has no `zarr.json`, and so does not open, until `finish`."""

    # A file's number, size and last checksum, the checksum of a chunk of zeros in it, and its time of change.
    record_length = 5

    def __init__(
        self, path: str, encoding: Encoding, side: str, label: str = "0", lasting: bool = True
    ) -> None:
        super().__init__(path, side, label, lasting)
        self.encoding, self.write_id = encoding, uuid.uuid4().hex
        self.shape, self.dtype, self.chunk = encoding.shape, encoding.dtype, encoding.file_shape

    def create(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self.path)

    def write(self, origin: Shape, block: np.ndarray) -> None:
        # Renaming a private file keeps two runs of one task from mixing their bytes.
        partial = os.path.join(self.side, uuid.uuid4().hex + PARTIAL)
        for index, values in self.encoding.files_in(origin, block):
            zero_checksums: set[bytes] = set()
            try:
                with durable.opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                    # A spill is read again soon, and may never have to reach the disk.
                    pieces, about = self.encoding.encode(values, zero_checksums), values.nbytes * self.lasting
                    size, piece = direct_writes.fill(descriptor, pieces, about)
                    if self.lasting:
                        durable.start_writeback(descriptor)
                self._place(partial, self.encoding.key(index))
            except BaseException:
                with suppress(OSError):
                    os.unlink(partial)
                raise
            zeros = int.from_bytes(zero_checksums.pop(), "little") if zero_checksums else _NO_ZEROS
            self._wrote((self.encoding.number_of(index), size, int.from_bytes(piece, "little"), zeros))

    def _place(self, partial: str, key: str) -> None:
        try:
            os.rename(partial, f"{self.path}/{key}")
        except FileNotFoundError:
            # Not `makedirs`: a straggling worker must not recreate the folders of a job that has ended.
            for folder in self._folders(key)[1:]:
                with suppress(FileExistsError):
                    os.mkdir(folder)
            os.rename(partial, os.path.join(self.path, key))

    def _folders(self, key: str) -> list[str]:
        parts = key.split("/")
        return [os.path.join(self.path, *parts[:depth]) for depth in range(len(parts))]

    def _key(self, number: int) -> str:
        return self.encoding.key(self.encoding.index_of(number))

    def _changed_paths(self, records: list[Record]) -> list[str]:
        """The file of each record, and then their folders."""
        keys = [self._key(record[0]) for record in records]
        one_in_each = {key.rpartition("/")[0]: key for key in keys}.values()
        folders = dict.fromkeys(folder for key in one_in_each for folder in self._folders(key))
        return [*(f"{self.path}/{key}" for key in keys), *(folders or [self.path])]

    def _make_durable(self, records: list[Record]) -> list[Record]:
        durable.sync_paths(paths := self._changed_paths(records))
        return [(*record, os.stat(path).st_ctime_ns) for record, path in zip(records, paths, strict=False)]

    def _damage(self, records: Iterator[Record]) -> str | None:
        for number, size, last_checksum, _, changed in records:
            key = self._key(number)
            file = os.path.join(self.path, key)
            if not os.path.isfile(file):
                return f"the finished chunk {key} is missing"
            status = os.stat(file)
            if (status.st_size, status.st_ctime_ns) == (size, changed):
                continue
            with open(file, "rb") as stream:
                stream.seek(size - CHECKSUM_BYTES)
                same = stream.read(CHECKSUM_BYTES + 1) == checksum_bytes(last_checksum)
            if not (same and self.encoding.is_intact(file)):
                return f"the finished chunk {key} is damaged"
        return None

    def finish(self, marks: Mapping[str, int] | None = None) -> list[str]:
        for key in self.encoding.all_keys():
            if not os.path.exists(os.path.join(self.path, key)):
                raise CorruptDataError(
                    f"Chunk {key} of {self.path!r} vanished before the commit. Store again."
                )
        metadata = os.path.join(self.path, METADATA)
        zeros = self._zero_chunks(ledger_marks(self.side) if marks is None else marks)
        durable.write_file(metadata, json_bytes(self.encoding.metadata(self.write_id, zeros)))
        return [metadata, *self._changed_paths(self._unsynced)]

    def _zero_chunks(self, marks: Mapping[str, int]) -> Iterator[int]:
        """The ledgers hold the writes of every process and every run, so only files with zeros are opened."""
        records = itertools.chain(self._recorded(marks), self._unsynced)
        for number, _, _, zeros, *_ in records:
            if zeros != _NO_ZEROS:
                index = self.encoding.index_of(number)
                yield from self.encoding.chunks_ending_in(checksum_bytes(zeros), self.path, index)

    def reader(self) -> Reader:
        return zarr_reader(self.path, self.encoding.metadata(self.write_id))
