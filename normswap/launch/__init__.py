"""From a spec and the layouts of its tensors to a kernel launch."""
