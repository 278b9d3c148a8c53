"""pycolmap, without its hold on SIGTERM."""

import signal
import threading

import pycolmap

# On import its logger takes SIGTERM for a crash, in place of any handler that saves a checkpoint.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)

__all__ = ["pycolmap"]
