"""Replaying blocks from CUDA graphs that are kept across steps.

`stack.py` and `runner.py` decide; `graphs.py` and `capture.py` only capture and replay.
"""
