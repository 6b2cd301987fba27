"""Give the re-run copies of everything that it can reach, and keep the rest read-only."""
