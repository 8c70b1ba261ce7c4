"""ooc inside compiled JAX code, through calls back to the host."""
