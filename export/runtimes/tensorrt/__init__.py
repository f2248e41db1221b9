"""An engine file and tensors in, checked against what it expects; its outputs out."""
