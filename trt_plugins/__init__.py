"""TensorRT plugins on pycuda."""
