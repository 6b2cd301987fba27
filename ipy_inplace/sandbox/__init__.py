"""Run the user's code on a copy of its state, in this process, and leave no trace."""
