"""Rows from JSON lines, CSV and TSV tables, dicts and WebDataset shards, for any kind of data."""
