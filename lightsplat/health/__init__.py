"""Scans, running statistics, snapshots and incidents. Knows tensors, not splats or Lightning."""
