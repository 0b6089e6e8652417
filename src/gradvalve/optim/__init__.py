"""Optimizers with PyTorch's formulas, written once for the three engines."""

from gradvalve.optim.adam import Adam, AdamW
from gradvalve.optim.optimizer import Optimizer
from gradvalve.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
