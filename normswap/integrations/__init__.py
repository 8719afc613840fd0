"""What is particular to another library, one file each. None loads its library."""
