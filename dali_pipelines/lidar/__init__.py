"""The LiDAR loader and its graph."""
