"""What a person reads about a finished run: report.html and the closing table."""
