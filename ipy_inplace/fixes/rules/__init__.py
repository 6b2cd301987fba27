"""Small rules, each of which proposes edits for one kind of fault."""
