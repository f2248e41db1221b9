"""A model, a `Backend` and inputs in; a verdict on outputs and layers, against float64, out."""
