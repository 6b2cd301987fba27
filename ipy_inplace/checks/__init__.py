"""The checks of a live run. Each file says what it watches, concludes and covered."""
