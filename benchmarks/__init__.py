"""Side-by-side runs against peers and limits. docs/performance.md has the method."""
