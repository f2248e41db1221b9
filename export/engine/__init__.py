"""TensorRT engines: building, records, loading, plugins in graphs, and the GPU backends."""
