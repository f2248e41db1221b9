"""A module whose tensors have a row for each of this rank's classes in; state dicts that say so,
and errors where training or a file would not be that of one process, out.
"""
