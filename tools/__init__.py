"""Tools around the algorithm files."""
