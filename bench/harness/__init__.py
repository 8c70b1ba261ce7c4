"""Run a tool on a job from a cold page cache, check its answer, and report the times."""
