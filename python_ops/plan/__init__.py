"""Which rows go into which batch on which rank. Pure functions of metadata."""
