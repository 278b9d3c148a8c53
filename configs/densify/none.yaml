# Keeps the initial Gaussians.
_target_: null
