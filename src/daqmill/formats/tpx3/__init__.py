"""Timepix3 raw data, which hold pixel hits and the edges of a time-to-digital converter (TDC)."""
