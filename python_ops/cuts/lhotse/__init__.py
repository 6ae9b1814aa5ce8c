"""Reading Lhotse's cuts and Shar folders as conversations."""
