"""One rule for each JAX primitive that runs in tiles."""
