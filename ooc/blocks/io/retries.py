"""Repeat a request through an outage, for as long as its result is still wanted."""

import functools
import itertools
import logging
import math
import random
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from time import monotonic, sleep
from typing import Any, TypeVar

from ooc.blocks.io.replies import RequestError

T = TypeVar("T")
_log = logging.getLogger("ooc")

# Long enough for a server to restart or a load balancer to fail over.
_PATIENT_SECONDS = 120
# For an address that has never answered, which is probably wrong, and for a job that is already ending.
_BRIEF_SECONDS = 1
_SECONDS_BETWEEN_WARNINGS = 30
# A pause is taken in steps, so that a thread soon notices Ctrl-C, which only the main thread receives.
_STEP_SECONDS = 0.1
# Apart from the generator of `random` itself, whose sequence belongs to the user.
_random = random.SystemRandom()


class OutageError(OSError):
    """A request still failed when the time for retries was over."""

    server = ""


class Retrier:
    """The retries of requests to one `server`. `config` has the form of obstore's `retry_config`."""

    def __init__(self, server: str, config: Mapping[str, Any]) -> None:
        self._server = server
        try:
            backoff = config.get("backoff", {})
            self._retries = float(config.get("max_retries", math.inf))
            self._seconds = config.get("retry_timeout", timedelta(seconds=_PATIENT_SECONDS)).total_seconds()
            self._first_pause = backoff.get("init_backoff", timedelta(seconds=0.1)).total_seconds()
            self._longest_pause = backoff.get("max_backoff", timedelta(seconds=5)).total_seconds()
            self._growth = float(backoff.get("base", 2))
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                f"retry_config={config!r} in storage_options cannot be used. It is a dict such as "
                '{"max_retries": 10, "retry_timeout": datetime.timedelta(minutes=5)}.'
            ) from None
        self._warned = -math.inf

    def call(self, action: str, request: Callable[[], T], *, patient: bool = True) -> T:
        """The result of `request`. `action` is for messages, as in "read 's3://bucket/key'"."""
        answered, pause, first_failure = _has_answered(self._server), self._first_pause, None
        for attempt in itertools.count(1):
            try:
                result = request()
            except RequestError as error:
                if error.status:
                    answered.set()
                if not error.transient:
                    raise
                # Keeping the error itself would tie its frames, and so the caller's buffers, into a cycle.
                fault, asked, doubtful = str(error), error.wait, error.unreachable and not answered.is_set()
            else:
                answered.set()
                return result
            now = monotonic()
            first_failure = now if first_failure is None else first_failure
            brief = doubtful or not patient or _job_is_ending(self._server)
            limit = min(self._seconds, _BRIEF_SECONDS) if brief else self._seconds
            left = first_failure + limit - now
            if attempt > self._retries or left <= 0:
                break
            # A single failure is routine, as when a server has closed an idle connection.
            if attempt > 1 and not brief and now - self._warned > _SECONDS_BETWEEN_WARNINGS:
                self._warned = now
                _log.warning("Could not %s (%s). Retrying for up to %.0f s.", action, fault, left)
            # At random, so that the threads which failed together do not all return together.
            self._pause(min(max(pause * (1 - _random.random() / 2), asked), left), interruptible=not brief)
            pause = min(pause * self._growth, self._longest_pause)
        advice = "Check the address and the network." if doubtful else "Try again when the server is back."
        raise self._outage(f"Could not {action}: {fault}. Gave up after attempt {attempt}. {advice}")

    def _outage(self, message: str) -> OutageError:
        error = OutageError(message)
        error.server = self._server
        return error

    def _pause(self, seconds: float, *, interruptible: bool) -> None:
        steps = math.ceil(seconds / _STEP_SECONDS)
        for _ in range(steps):
            if interruptible and _job_is_ending(self._server):
                return
            sleep(seconds / steps)


@functools.lru_cache(maxsize=256)
def _has_answered(server: str) -> threading.Event:
    return threading.Event()


def _job_is_ending(server: str) -> bool:
    """Whether some thread is handling Ctrl-C, an exit, or an outage of `server` that did not pass.

    On its way out, a job waits for its threads and sends requests to tidy up. Were those retried in full,
    Ctrl-C would take minutes. The exception in flight shows this to every pool of threads, without a
    signal handler.
    """
    for handled in sys._current_exceptions().values():
        # Python 3.11 gives (type, value, traceback).
        error: Any = handled[1] if isinstance(handled, tuple) else handled
        while error is not None:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                return True
            if isinstance(error, OutageError) and error.server == server:
                return True
            error = error.__context__
    return False
