"""Small made-up data sets, for `demo`, `doctor` and the examples."""
