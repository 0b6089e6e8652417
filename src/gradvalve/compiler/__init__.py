"""Compiles a staged NumPy function to native code."""
