"""Measures what making XLA the accelerator does to PyTorch. docs/xla.md holds the results."""
