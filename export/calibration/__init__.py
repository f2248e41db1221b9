"""A graph and batches in; the range of each activation, which a lower precision must hold, out."""
