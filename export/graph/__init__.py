"""ONNX files in, checked graphs out, and back. Also the layer marks, and questions about nodes."""
