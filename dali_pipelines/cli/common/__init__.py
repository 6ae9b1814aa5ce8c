"""What all commands share: opening the data, and giving the result."""
