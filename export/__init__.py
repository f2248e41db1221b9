"""Fold, export and verify trained models."""
