import time


def wait_for(condition, timeout=20, what=None):
    """Return the condition's first true result."""
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"After {timeout} s, still not: {what or condition}"
        time.sleep(0.02)
    return result
