"""A model's repeated blocks, the passes that call them, and the Python state that they reach."""
