"""Replaying checkpointed blocks from CUDA graphs. `stack.py` is the way in."""
