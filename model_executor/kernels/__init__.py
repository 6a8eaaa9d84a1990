"""Triton kernels. Each sits beside its PyTorch twin, which is its specification, its test oracle and the CPU path."""
