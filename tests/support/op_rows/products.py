"""Rows for `einsum` and the other products, and for the ops of convolution."""

import numpy as np
from numpy import linalg

from gradvalve.autodiff.ops.convolution import convolve
from gradvalve.autodiff.ops.windows import Window, windows
from support.op_table import Row, real

WINDOW = Window(size=(2, 3), stride=(2, 1), dilation=(1, 2))


def windows_by_indexing(image):
    """`WINDOW` on 5 rows and 6 columns."""
    rows, columns = np.array([[0, 1], [2, 3]]), np.array([[0, 2, 4], [1, 3, 5]])
    return image[:, rows[:, :, None, None], columns]


def einsum_along_its_path(*arrays):
    path, _ = np.einsum_path("ij,jk,kl", *arrays)
    return np.einsum("ij,jk,kl", *arrays, optimize=path)


ROWS = [
    Row("inner", np.inner, real(2, 3), real(2, 2, 3)),
    Row("outer", lambda a, b: [np.outer(a, b), linalg.outer(a[0], b)], real(2, 2), real(3)),
    Row("vdot", np.vdot, real(2, 3), real(3, 2)),
    Row("vecdot", lambda a, b: np.vecdot(a, b, axis=0), real(3, 2, 1), real(3, 2)),
    Row("kron", np.kron, real(2, 3), real(2, 1, 2)),
    Row("cross", lambda a, b: np.cross(a, b, axisa=0, axisc=0), real(3, 2), real(3)),
    Row("linalg.cross", linalg.cross, real(2, 3), real(3)),
    Row("linalg.trace", lambda a: linalg.trace(a, offset=1), real(2, 3, 4)),
    Row("linalg.diagonal", lambda a: linalg.diagonal(a, offset=-1), real(2, 3, 4)),
    Row(
        "linalg.multi_dot",
        lambda *arrays: linalg.multi_dot(arrays),
        *(real(2, 3), real(3, 2), real(2)),
    ),
    Row("einsum", lambda a, b: np.einsum("...ij,j...k->k...i", a, b), real(2, 2, 3), real(3, 1, 2)),
    Row("einsum, diagonals", lambda a, b: np.einsum("iji,jk->ji", a, b), real(2, 3, 2), real(3, 2)),
    Row("einsum_path", einsum_along_its_path, real(2, 3), real(3, 2), real(2, 2)),
    Row(
        "windows",
        lambda image: windows(image, window=WINDOW),
        real(2, 5, 6, 2),
        reference=windows_by_indexing,
    ),
    Row(
        "convolve, the op of nn.conv2d",
        lambda image, weights: convolve(image, weights / 4, window=WINDOW),
        real(2, 5, 6, 2, 2),
        real(2, 3, 2, 2, 3),
        reference=lambda image, weights: np.einsum(
            "nhawbgi,abgio->nhwgo", windows_by_indexing(image), weights / 4
        ),
    ),
]

if hasattr(np, "matvec"):
    ROWS.append(Row("matvec", np.matvec, real(2, 2, 3), real(3)))
    ROWS.append(Row("vecmat", np.vecmat, real(2, 1, 2), real(2, 2, 3)))
