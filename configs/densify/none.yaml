# Keeps the initial Gaussians.
{}
