"""Triton source, and nothing that runs on the host."""
