"""A model's matrices in 4 bits, with which its own pass guesses what the real weights will say.

Each 32 weights of a column share a step and a zero in 16 bits, so a weight takes 4.5 bits. Inputs
are rounded to 8 bits in groups of 32.
"""

import numpy as np

from treespec.cpu._four_bits import FourBits, packed_size, sample
from treespec.targets.cpu._model import CpuModel

CACHE_LINE = 64


class FourBitCopy:
    """It never changes and holds nothing of the model's, so calls and threads can share it.

    Norms, biases, routers, embeddings and LoRA adapters are not copied.
    """

    def __init__(self, cpu_model: CpuModel) -> None:
        """Raises `MemoryError` if there is no room."""
        weights = cpu_model.matrices()
        self.nbytes, self._sample = self.size_for(cpu_model), sample(weights)
        # NumPy asks for huge pages, which are faster both to fill and to read.
        memory = np.empty(self.nbytes, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        self.matrices: list[FourBits] = []
        for weight in weights:
            end = start + packed_size(weight.shape)
            self.matrices.append(FourBits(weight, memory[start:end]))
            start = end

    @staticmethod
    def size_for(cpu_model: CpuModel) -> int:
        """The bytes that a copy would take."""
        return CACHE_LINE + sum(packed_size(each.shape) for each in cpu_model.matrices())

    def is_stale(self, cpu_model: CpuModel) -> bool:
        """Whether the weights have changed. It may miss a change to a few of them by `.data`."""
        return sample(cpu_model.matrices()) != self._sample

    def fits(self, cpu_model: CpuModel) -> bool:
        """Whether the shapes are still the model's, so that even a stale copy can draft."""
        return [each.shape for each in cpu_model.matrices()] == [
            each.shape for each in self.matrices
        ]
