"""Put a fix to work in the running session and in files, and take it back."""
