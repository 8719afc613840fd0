"""Triton kernels and their launch plans. Nothing here knows an `nn.Module`."""
