"""Where a running job keeps its spills and checkpoints."""
