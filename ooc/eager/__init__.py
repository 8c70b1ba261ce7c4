"""Functions that run jobs at once, because the data decides the shape of their result."""
