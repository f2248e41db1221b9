"""Coarse logits and full-size labels in; the cross-entropy over the pixels of all ranks out."""
