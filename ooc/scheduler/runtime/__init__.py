"""Run the tasks of one stage on one device."""
