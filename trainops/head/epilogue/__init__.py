"""The head's two passes with the loss in the product's epilogue: no pass reads the logits.

The forward product stores E = exp(logit - shift), and the rows' statistics. The softmax is E times
a scale for each row, so the backward products take E as it is, and the scale goes into the
features and their gradient. `_passes.py` has the algebra. `_stages.py` is the product in plain
torch, and `_kernels.py` in Triton. `_choice.py` says which steps come here.
"""
