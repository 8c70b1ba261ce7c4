"""`ooc.memmap`: .npy files whose rows are read and changed in place."""
