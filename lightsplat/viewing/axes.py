"""The directions that a viewer can take as up. Apart, so that `--help` needs no torch."""

import numpy as np

UP_AXES = {
    f"{sign}{name}": np.eye(3)[index] * (1 if sign == "+" else -1)
    for index, name in enumerate("xyz")
    for sign in "+-"
}
