"""Recognising the norms of a model by what they compute, and swapping them in place."""
