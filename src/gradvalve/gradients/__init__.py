"""The interface, written once over the engine protocol: valves, transforms and gradient values.

Modules with nested functions postpone their annotations, which `torch.compile` cannot evaluate.
"""
