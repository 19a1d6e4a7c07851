"""What can be read from a representation."""
