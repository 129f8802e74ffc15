"""One module per data format, for both directions."""
