"""The loaders' work on NumPy arrays. Private, and free of DALI."""
