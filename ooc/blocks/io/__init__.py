"""Bytes in files, archives and object stores, whatever array they hold."""
