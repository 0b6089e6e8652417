"""Exact control of gradients on NumPy, PyTorch and JAX."""
