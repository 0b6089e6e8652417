"""The built-in engine: NumPy, differentiated by `autodiff` and compiled by `compiler`."""

from gradvalve.engines.numpy.engine import NumpyEngine

ENGINE = NumpyEngine()
