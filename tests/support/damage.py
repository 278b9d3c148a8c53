"""Damaged copies of a file, for property tests of its parser."""

import tracemalloc
import warnings
from contextlib import contextmanager, suppress

from hypothesis import strategies as st

from lightsplat.errors import InputError, LightsplatWarning

_POISON = [
    b"\xff" * 4,
    b"\xff" * 7 + b"\x7f",
    b"\0" * 4,
    b"9" * 14,
    b"-1",
    b"nan",
    b"1e999",
    b"null",
]
_POISON += [b"\n", b" ", b"[", b'""', b"{}", b""]

# Where, as a share of the length; how many bytes go; and what comes in their place.
_edit = st.tuples(
    st.integers(0, 1000).map(lambda n: (n / 1000) ** 3),  # headers come first
    st.sampled_from([0, 1, 4, 8, None, 10**9]),
    st.sampled_from(_POISON) | st.binary(max_size=4),
)
edits = st.lists(_edit, min_size=1, max_size=3)


def damaged(data, edits):
    for share, removed, added in edits:
        at = int(share * len(data))
        data = data[:at] + added + data[at + (len(added) if removed is None else removed) :]
    return data


@contextmanager
def little_memory(most=30e6):
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < most


@contextmanager
def read_or_refused():
    """Any other error fails the test, and so does a large allocation."""
    with little_memory(), suppress(InputError), warnings.catch_warnings():
        warnings.simplefilter("ignore", LightsplatWarning)
        yield
