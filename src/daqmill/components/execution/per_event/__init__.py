"""Code that is written for one event, run on a batch by a loop in Python or in Numba."""
