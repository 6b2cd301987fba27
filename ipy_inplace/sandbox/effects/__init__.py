"""Stop, mute or undo what a re-run does outside memory."""
