"""`distributed` imports Numba before it moves a CuPy array, but uses RMM."""

import sys
from types import ModuleType

# Registered here, since an installed numba-cuda would redirect the import of a file to itself.
cuda = sys.modules["numba.cuda"] = ModuleType("numba.cuda")
