"""Run the user's code again, on a copy: what to run, and the one runner that does it."""
