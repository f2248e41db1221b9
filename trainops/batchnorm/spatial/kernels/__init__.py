"""Triton kernels, each compiled when it is first needed. Every value has one writer.

Tensors are (images, depth, height, width, channels) in memory, with fewer than 2^31 elements. A
thread takes V channels. Widths come in such groups, which tells Triton that they are aligned.
"""
