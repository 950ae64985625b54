"""How this version of Triton lays threads over a tile."""

import triton

# Along which dimension a warp's threads lie, in an access of which it can prove no two lanes to be neighbours.
THREADS_DEFAULT_TO_LAST_DIMENSION = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)
