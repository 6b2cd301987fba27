"""The ways in: IPython, `watch()` and the command."""
