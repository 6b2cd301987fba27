"""The one toolkit for syntax: reading statements, and editing them as text."""
