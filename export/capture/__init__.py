"""A PyTorch model and an example in; an unoptimised ONNX graph with its layers marked out."""
