"""Run a tool on a job from a cold or a warm page cache, check its answer, and report the times."""
