"""What stands between a layer and the next convolution: resizes, joins, sums, pools, depthwise.

Each has a form in plain torch, and kernels for channels-last tensors on a GPU.
"""
