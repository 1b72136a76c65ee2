"""What a person reads about a run: report.html, the closing table, and what Prefect and DVC show."""
