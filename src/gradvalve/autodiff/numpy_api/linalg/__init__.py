"""`np.linalg` for traced values. Its products are with the other products."""

from gradvalve.autodiff.numpy_api.linalg import factorizations, norms, solving

__all__ = ["factorizations", "norms", "solving"]
