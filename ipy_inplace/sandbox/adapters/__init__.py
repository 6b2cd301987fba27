"""The parts of torch and Jupyter that a re-run has to use, and that need a hand."""
