"""Worker threads and processes, and the memory that their samples travel in."""
