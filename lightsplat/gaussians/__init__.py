"""The Gaussians as a table: how it starts, and the only code that changes its rows."""
