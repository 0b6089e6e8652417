"""The kinds of kernel, one to a module. `kernel.py` says what a new kind must provide."""
