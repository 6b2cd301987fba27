"""A report as text, HTML, Markdown, a table and a widget. Nothing here knows of torch."""
