"""Having a sample's bytes at hand before a worker asks for them."""
