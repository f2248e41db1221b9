"""Tools for working on trainops."""
