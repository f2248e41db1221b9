"""Paths and options in; files and a report out. Each file reads as one command's pipeline."""
