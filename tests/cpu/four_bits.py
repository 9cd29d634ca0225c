"""What packed matrices and 8-bit inputs stand for, in NumPy."""

import numpy as np

from treespec.cpu._four_bits import FourBits, packed_size

BLOCK = np.dtype([("levels", np.uint8, (4, 16, 4)), ("codes", np.uint16, 16)])


def packed(weight):
    """Returns the `FourBits` of a weight, and the float64 numbers that it holds."""
    memory = np.empty(packed_size(weight.shape), np.uint8)
    matrix, (*experts, columns, depth) = FourBits(weight, memory), weight.shape
    blocks = memory.view(BLOCK).reshape(-1, -(-columns // 16), -(-depth // 32))
    levels = np.concatenate([blocks["levels"] & 15, blocks["levels"] >> 4], -1)
    codes = blocks["codes"].astype(np.int64)[..., None, :, None]
    steps, zeros = (1 + codes % 2048 / 2048) * 2.0 ** (codes // 2048 - 24), codes % 64 / 4
    numbers = (steps * (levels - zeros)).transpose(0, 1, 4, 2, 3, 5)
    return matrix, numbers.reshape(*experts, 16 * blocks.shape[1], -1)[..., :columns, :depth]


def in_groups(values):
    return np.pad(values, [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)


def in_bytes(inputs):
    """Rounds float32 rows as the product does."""
    groups = in_groups(inputs)
    top = np.abs(groups).max(-1, keepdims=True).clip(1e-20)
    rounded = np.rint(groups * (127 / top)) * top.astype(np.float64) / 127
    return rounded.reshape(len(inputs), -1)[:, : inputs.shape[1]]
