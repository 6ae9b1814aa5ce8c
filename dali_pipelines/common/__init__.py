"""Arguments that several loaders share: rows, cuts, text and the augmentation of sound."""
