"""Lightning callbacks. Each works with no arguments."""

from lightsplat.callbacks.anomaly import AnomalyDetector
from lightsplat.callbacks.checkpoint import LastCheckpoint
from lightsplat.callbacks.clamp import GradientClamp
from lightsplat.callbacks.densification import DensificationScheduler
from lightsplat.callbacks.exporter import SplatExporter
from lightsplat.callbacks.renders import RenderLogger
from lightsplat.callbacks.repair import NaNRepair
from lightsplat.callbacks.viewer import LiveViewer

__all__ = [
    "AnomalyDetector",
    "DensificationScheduler",
    "GradientClamp",
    "LastCheckpoint",
    "LiveViewer",
    "NaNRepair",
    "RenderLogger",
    "SplatExporter",
]
