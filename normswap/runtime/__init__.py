"""Running one call: its route, its autograd node, and the reason when PyTorch takes it."""
