"""The command line. Nothing here imports JAX until a command has something to compute."""

from ooc.cli.program import main

__all__ = ["main"]
