"""Run loops and branches within a budget: as compiled code where a step fits, or as a job for each step."""
