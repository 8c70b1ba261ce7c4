"""Tiles of inputs that stay in memory from one job to the next, and the choice of which ones do.

A repeated job reads its inputs in a cycle. Were the least recently used tile to make way for each new one,
every tile would be gone just before it is wanted again. So what is held stays, and the rest is read anew.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ooc.units import format_bytes

# What so many jobs in a row have not asked for is forgotten. A loop may have several jobs in each turn.
_IDLE_JOBS = 16


class Wish(NamedTuple):
    """The tiles of one input that a job is going to read."""

    tiles: int
    tile_bytes: int
    # The fingerprint of each array that they come from, with its name.
    versions: frozenset[tuple[str, str]]


@dataclass(eq=False)
class HeldTiles:
    """Some of the tiles of a `Wish`, each under the position of its first element."""

    wish: Wish
    jobs: int = 0
    last_job: int = 0
    # How many tiles it may have once the running job has ended.
    limit: int = 0
    tiles: dict[tuple[int, ...], Any] = field(default_factory=dict)
    # The futures of those that the running job adds.
    arriving: dict[tuple[int, ...], Any] = field(default_factory=dict)

    @property
    def has_room(self) -> bool:
        return len(self.tiles) + len(self.arriving) < self.limit


class Cache:
    """Keeps part of the inputs in memory between the jobs that get it as their option `cache`.

    It takes what each job's plan leaves of `memory`, so the two together stay within that budget. An input
    that has changed is read again. Its memory is freed with the object, or by `clear`.

    Example:
        >>> x, cache = ooc.arange(1000).store("x.zarr"), ooc.Cache()
        >>> int(x.sum().compute(memory="1MB", cache=cache))
        499500
        >>> ooc.explain(x.sum(), memory="1MB", cache=cache).bytes_read
        0
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, HeldTiles] = {}
        self._jobs = 0
        self._in_use = threading.Lock()

    def __reduce__(self) -> tuple:
        return Cache, ()

    def __repr__(self) -> str:
        return f"<ooc.Cache of {format_bytes(self.nbytes)}>"

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(len(held.tiles) * held.wish.tile_bytes for held in list(self._held.values()))

    def clear(self) -> None:
        """Free all that it holds.

        Example:
            >>> cache = ooc.Cache()
            >>> _ = ooc.arange(1000).store("x.zarr").sum().compute(cache=cache)
            >>> cache.clear()
            >>> cache.nbytes
            0
        """
        self._held = {}


class Share(NamedTuple):
    """What a cache holds of one input, in tiles: when a job begins, and when it ends."""

    wish: Wish
    before: int
    after: int


def shares(cache: Cache, wishes: Mapping[Hashable, Wish], room: int) -> dict[Hashable, Share]:
    """How a job would divide `room` bytes. Its `wishes` come in the order of their worth."""
    versions = {pair for wish in wishes.values() for pair in wish.versions}
    names = {name for name, _ in versions}
    known = {
        key: held
        for key, held in list(cache._held.items())
        if all(pair in versions or pair[0] not in names for pair in held.wish.versions)
        and (held.wish == wishes[key] if key in wishes else cache._jobs - held.last_job < _IDLE_JOBS)
    }
    every = {**{key: held.wish for key, held in known.items()}, **wishes}
    # What only one job has asked for, such as a batch, makes way for what several have, such as weights.
    repeated = {key for key, held in known.items() if held.jobs + (key in wishes) > 1}
    present = {key: len(held.tiles) for key, held in known.items()}
    counts = dict.fromkeys(every, 0)
    for is_repeated in (True, False):
        for most in (present, {key: wish.tiles for key, wish in wishes.items()}):
            for key in most:
                if (key in repeated) == is_repeated:
                    added = min(most[key] - counts[key], max(room, 0) // every[key].tile_bytes)
                    counts[key] += added
                    room -= added * every[key].tile_bytes
    return {key: Share(every[key], min(present.get(key, 0), n), n) for key, n in counts.items()}


@contextmanager
def lent(cache: Cache, wishes: Mapping[Hashable, Wish], room: int) -> Iterator[dict[Hashable, HeldTiles]]:
    """The cache's contents, cut to their `shares`, for one job. None of them if another job has them."""
    if not cache._in_use.acquire(blocking=False):
        yield {}
        return
    contents: dict[Hashable, HeldTiles] = {}
    try:
        for key, share in shares(cache, wishes, room).items():
            held = cache._held.get(key)
            contents[key] = held = held if held and held.wish == share.wish else HeldTiles(share.wish)
            held.limit = share.after
            while len(held.tiles) > share.before:
                held.tiles.popitem()
            if key in wishes:
                held.jobs, held.last_job = held.jobs + 1, cache._jobs + 1
        cache._held, cache._jobs = contents, cache._jobs + 1
        yield contents
        # Only a job that has succeeded is sure to have filled its tiles, from inputs that were sound.
        for held in contents.values():
            held.tiles |= {origin: future.result() for origin, future in held.arriving.items()}
    finally:
        for held in contents.values():
            held.arriving.clear()
        cache._in_use.release()
