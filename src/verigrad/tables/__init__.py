"""The tables that pass between stages: their columns, their checks, and their Parquet files."""
