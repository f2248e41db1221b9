"""A mask for a whole model in; the mask of each layer's own input out."""
