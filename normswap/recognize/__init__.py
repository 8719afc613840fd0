"""Finding out what a piece of code computes, without any effect on it."""
