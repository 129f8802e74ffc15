import time

import daqmill


@daqmill.factory
def slow(keys, *, seconds: float, until: int = 2**62):
    """Waits, as for a GPU or a database, on each event before the number `until`."""
    time.sleep(seconds * int((keys.key.to_numpy() < until).sum()))
    return keys.key
