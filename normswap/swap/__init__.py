"""Changing a model, and reporting on it."""
