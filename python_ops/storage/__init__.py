"""Bytes from local files, remote files, tar members and the cache."""
