"""An ONNX file in; a TensorRT engine and its record out. Needs no torch and runs nothing."""
