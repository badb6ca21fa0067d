import time


def wait_for(condition, what="a condition", timeout=90.0, pause=0.005):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up after {timeout:g} s of waiting for {what}"
        time.sleep(pause)
    return value
