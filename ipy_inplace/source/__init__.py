"""The text of cells and files, and which line of it a frame is at."""
