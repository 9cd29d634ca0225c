"""The CPU's kernels, with which a row gets the same bits in any pass. It needs torch."""
