"""What a patched module is made of: its generated class, its state, and the features' protocol."""
