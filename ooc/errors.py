"""The errors that have no built-in equivalent."""


class MemoryBudgetError(MemoryError):
    """The job cannot run within `memory`."""

    # The `memory` that the message advises, for a caller that planned with only a part of the user's.
    _enough_memory: int | None = None


class CorruptDataError(OSError):
    """Stored data is missing, truncated or altered."""
