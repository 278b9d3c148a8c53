"""This process's memory, as Linux reports it."""

from pathlib import Path


def memory(name: str) -> int:
    """In bytes. "VmRSS" is the present level, and "VmHWM" the peak."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024
