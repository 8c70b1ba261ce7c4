"""One reader for each file format, and the byte-level routines that they share."""
