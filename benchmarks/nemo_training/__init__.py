"""NeMo's real `DuplexSTTModel` on our `DataModule`. This package runs in NeMo's environment."""
