"""Processors: user code that sees every event in order, in the tap."""
