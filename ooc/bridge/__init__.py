"""`ooc.jit`: trace an ordinary JAX function, and turn its jaxpr into ooc's graph."""
