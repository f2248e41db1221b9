"""Synchronised batch norm and class-sharded cross-entropy for PyTorch."""
