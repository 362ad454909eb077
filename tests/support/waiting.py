import time


def wait_for(condition, timeout=20, what=None):
    """Return the condition's first true result."""
    started_at = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started_at
        assert waited < timeout, f"After {timeout} s, still not: {what or condition}"
        time.sleep(min(0.01 + waited / 10, 0.1))  # Asking takes CPU from what is waited for.
    return result
