"""The package's logger and warnings."""

import logging
import sys
import warnings

from lightsplat.errors import LightsplatWarning


class _ConsoleUnlessConfigured(logging.Handler):
    """Prints only while the application has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


log = logging.getLogger("lightsplat")
log.addHandler(_ConsoleUnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def warn(message: str) -> None:
    warnings.warn(message, LightsplatWarning, stacklevel=2)
