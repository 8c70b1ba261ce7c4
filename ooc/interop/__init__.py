"""How a lazy array appears to Dask, xarray and notebooks."""
