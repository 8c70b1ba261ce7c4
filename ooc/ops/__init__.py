"""NumPy's functions as graph builders, with their kernels."""
