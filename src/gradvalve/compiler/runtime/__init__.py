"""What runs a compiled program: its table of calls, the driver that walks it, and the threads."""
