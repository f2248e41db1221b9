"""An artifact and arrays in; outputs and each layer's error out. One `Backend` for each way."""
