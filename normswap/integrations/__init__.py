"""What is particular to another library, one file each. None imports its library."""
