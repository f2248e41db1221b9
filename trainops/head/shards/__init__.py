"""A module whose tensors have a row for each of this rank's classes in; state dicts that say so,
and errors for code that takes those rows for the whole, out.
"""
