"""Lightning callbacks. Each works with no arguments."""

from lightsplat.callbacks.densification import DensificationScheduler
from lightsplat.callbacks.exporter import SplatExporter

__all__ = ["DensificationScheduler", "SplatExporter"]
