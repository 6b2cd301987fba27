"""Run the user's code again, on a copy."""
