import hashlib

import torch


def fingerprint(batch):
    """Equal for batches that are equal bit for bit."""
    if isinstance(batch, torch.Tensor):
        content = hashlib.sha1(batch.cpu().contiguous().numpy().tobytes()).hexdigest()
        return str(batch.dtype), tuple(batch.shape), content
    if isinstance(batch, dict):
        return {key: fingerprint(value) for key, value in batch.items()}
    return [fingerprint(item) for item in batch] if isinstance(batch, tuple | list) else batch


def epoch(loader):
    return [fingerprint(batch) for batch in loader]
