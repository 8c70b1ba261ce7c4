"""The progress bar."""

from __future__ import annotations

import sys
import time
import warnings
from typing import Any

_DELAY_SECONDS = 2.0


def _is_watched() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Shows the job's bytes, in proportion to its estimated time, once it has run for a while."""

    def __init__(self, nbytes: int, wanted: bool | None) -> None:
        self._total, self._start = max(nbytes, 1), time.time()
        self._show_at = (
            0.0 if wanted else _DELAY_SECONDS if wanted is None and _is_watched() else float("inf")
        )
        self._bar: Any = None
        self._first: float | None = None

    def reached(self, fraction: float) -> None:
        done = min(fraction, 1) * self._total
        if self._first is None:
            self._first = done
        if self._bar is None and time.time() - self._start >= self._show_at:
            self._bar = self._new_bar(self._first)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def _new_bar(self, initial: float) -> Any:
        with warnings.catch_warnings():
            # In a notebook without widgets tqdm warns, and then draws text.
            warnings.simplefilter("ignore")
            from tqdm.auto import tqdm

        class Bar(tqdm):
            # Its monitoring thread would outlive the job.
            monitor_interval = 0

        bar = Bar(
            total=self._total, initial=initial, desc="ooc", unit="B", unit_scale=True, smoothing=0, miniters=0
        )
        bar.start_t = self._start
        return bar

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
