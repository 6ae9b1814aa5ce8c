"""The video loader and its graphs."""
