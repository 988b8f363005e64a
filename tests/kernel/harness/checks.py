"""Assertions that say what they were about."""

import time
from collections.abc import Callable


def expect(got: object, wanted: object, what: str) -> None:
    assert got == wanted, f"{what}: got {got!r}, wanted {wanted!r}"


def until(condition: Callable[[], object], what: str, seconds: float = 90) -> None:
    """Waits for `condition`. The limit only ends a hang, and is generous as a guest's processor is emulated."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(0.2)
