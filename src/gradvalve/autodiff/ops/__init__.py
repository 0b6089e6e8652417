"""The core ops, each beside all of its rules. `numpy_api` composes the rest of NumPy from them."""
