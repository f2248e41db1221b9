"""A model and its optimisers in; a folder that any number of ranks can load out, and back.

`storage/_checkpoint.py` has the keys, and `_folder.py` the way in which one save replaces another.
"""
