"""The public functions: those of `ops/` and the layers above it, taking and returning `Array`."""
