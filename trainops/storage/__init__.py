"""A file or a checkpoint's folder in; its content out, checked for damage, with no code run.

Training and export both read through this.
"""
