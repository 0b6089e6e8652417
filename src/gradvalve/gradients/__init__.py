"""The interface, written once over the engine protocol: valves, transforms and gradient values."""
