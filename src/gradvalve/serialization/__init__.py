"""Saving trees as safetensors files, and loading them on any engine."""

from gradvalve.serialization.reading import load
from gradvalve.serialization.writing import save

__all__ = ["load", "save"]
