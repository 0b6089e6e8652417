"""The valves that are single ops. Each is its first operand, with other partials.

A trace applies an op again to the stripped values, so a valve acts at every order.
"""

from gradvalve.autodiff.kinds import Elementwise

stop_gradient = Elementwise("stop_gradient", lambda x: x, is_identity=True)

scale_gradient = Elementwise("scale_gradient", lambda x, y: x, lambda y: y, None, is_identity=True)
"""The operands have one shape and dtype, or the scale `y` broadcasts to `x`."""

straight_through = Elementwise("straight_through", lambda x, y: x, None, 1, is_identity=True)
"""The operands have one shape and dtype."""
