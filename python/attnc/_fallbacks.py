"""Counts the calls that a framework routed to attnc, and that fell back to the framework."""

import logging
import threading
from collections import Counter

_reasons: Counter[str] = Counter()
_lock = threading.Lock()


def record(reason: str) -> None:
    with _lock:
        _reasons[reason] += 1
        is_new = _reasons[reason] == 1
    if is_new:
        logging.getLogger("attnc").warning("attnc left a call to torch: %s", reason)


def fallbacks() -> dict[str, int]:
    """Returns the number of calls that fell back to torch, by reason."""
    with _lock:
        return dict(_reasons)
