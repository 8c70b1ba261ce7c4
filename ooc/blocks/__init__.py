"""Stored arrays: readers, writers, and the commit that makes a result whole or absent."""
