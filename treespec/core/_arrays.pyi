from typing import Any

import numpy as np
from numpy.typing import NDArray

def read_integers(array: Any, name: str) -> NDArray[np.int64]: ...
