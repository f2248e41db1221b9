"""`torchrun ... -m trainops.check`: a user's ranks in; errors against float64, and timings, out."""
