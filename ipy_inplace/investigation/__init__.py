"""The way from a failure, or from the user's own edit, to a report."""
