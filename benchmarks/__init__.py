"""Side-by-side runs against peers and limits. README.md has the method."""
