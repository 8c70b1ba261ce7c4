"""Decide where the tasks of a stage run: on one device, on several, or on a Dask cluster."""
