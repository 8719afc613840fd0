"""Our kernels inside the graphs that `torch.compile` gives to Inductor."""
