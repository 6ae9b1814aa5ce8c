"""Lightning, NeMo and Hugging Face. They know a loader by its public names and by `interface`."""
