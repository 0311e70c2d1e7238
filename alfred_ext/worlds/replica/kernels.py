"""The numba decorators of the replica, and 3-vector operations on tuples of either float type."""

from typing import Any

import numpy as np
from numba import njit

from alfred_ext.worlds.replica.geometry import FloatArray

compile_kernel = njit(cache=True, fastmath=True, error_model="numpy", nogil=True)
inline_kernel = njit(forceinline=True, fastmath=True, error_model="numpy")

Index = int | np.integer
"""Hot loops use unsigned indices, for which numba omits the negative-index test."""
Scalar = Any
"""`float` or `np.float32`. numba's stubs cannot propagate a type variable."""
Vector = tuple[Scalar, Scalar, Scalar]


@inline_kernel
def get_column(matrices: FloatArray, index: int, column: int) -> Vector:
    return matrices[index, 0, column], matrices[index, 1, column], matrices[index, 2, column]


@inline_kernel
def dot(a: Vector, b: Vector) -> Scalar:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline_kernel
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline_kernel
def subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]
