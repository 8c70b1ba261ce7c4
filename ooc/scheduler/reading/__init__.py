"""Read a selection of sources into a buffer, and estimate what that costs."""
