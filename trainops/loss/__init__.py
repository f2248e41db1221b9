"""Each rank's slice of the logits and the labels in; the cross-entropy over all classes out."""
