"""A LoRA layer as one autograd node: `base(x) + B(A(dropout(x))) * scale`."""
