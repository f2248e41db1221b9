"""A `Call` in, the layer's output out. One file for each way to run; `_choice.py` picks one."""
