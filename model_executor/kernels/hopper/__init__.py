"""Kernels for Hopper (H100, H200) in Gluon, Triton's lower-level language. Attention and the products bound prefill.

Those have one program for each processor. In it one group of warps, the loader, draws tiles from a counter and
fills rings in shared memory, while the others, the workers, only compute. So a tile's loads overlap
the end of the tile before it, which Triton's own pipelining cannot arrange.
"""
