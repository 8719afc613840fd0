"""Changing a `forward`, so that neighbouring operations meet in one kernel."""
