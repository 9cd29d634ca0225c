import numpy as np
import pytest

from treespec.core._linear import PANEL_COLUMNS, multiply


@pytest.mark.parametrize("columns", [each for each in (16, 32) if each <= PANEL_COLUMNS])
@pytest.mark.parametrize(("count", "depth", "shares"), [(1, 1, 1), (5, 37, 2), (2, 130, 3)])
def test_every_number_of_rows(rng, columns, count, depth, shares):
    panels = rng.standard_normal((count, depth, columns), np.float32)
    for rows in range(1, 66):
        inputs = rng.standard_normal((rows, depth), np.float32)
        found = np.full((rows, count * columns), np.nan, np.float32)
        addresses = [each.ctypes.data for each in (inputs, panels, found)]
        multiply(addresses[0], rows, addresses[1], panels.shape, addresses[2], 0, shares)
        np.testing.assert_allclose(found, inputs.astype(float) @ np.hstack(panels), atol=1e-4)
