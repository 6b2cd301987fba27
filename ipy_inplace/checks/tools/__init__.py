"""What the checks work with."""
