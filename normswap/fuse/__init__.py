"""Rewriting a module's methods, so that the steps of each fusion run as one kernel."""
