"""Manifests, CSV and TSV tables, and WebDataset samples, as indexed rows. Decodes no media."""
