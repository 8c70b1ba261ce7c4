"""Zarr: reading versions 2 and 3, and writing version 3."""
