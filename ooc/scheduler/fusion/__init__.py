"""Group a graph into stages, and each stage into compiled kernels."""
