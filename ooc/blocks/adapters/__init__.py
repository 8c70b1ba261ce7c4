"""Readers for arrays that the caller already holds."""
