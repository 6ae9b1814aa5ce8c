"""Rows from JSON lines, tables, data frames, dicts and WebDataset shards, for any kind of data."""
