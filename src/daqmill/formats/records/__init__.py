"""Fixed-size binary records, whose fields the configuration lists."""
