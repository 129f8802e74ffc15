"""Conditions: values that hold for an interval of keys, such as slow-control readings."""
