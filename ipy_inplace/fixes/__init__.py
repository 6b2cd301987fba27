"""Candidate edits, and their verification on a copy."""
