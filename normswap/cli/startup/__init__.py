"""The folder that `normswap run` puts on `PYTHONPATH`, to reach a program's child processes."""
