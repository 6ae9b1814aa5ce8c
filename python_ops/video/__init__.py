"""Video manifests, frame selection and CPU decoding."""
