"""Loaders from the configuration files of NeMo and LiDARverse."""
