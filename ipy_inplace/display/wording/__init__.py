"""Every sentence of a report. The engine hands up records, which are put into words here."""
