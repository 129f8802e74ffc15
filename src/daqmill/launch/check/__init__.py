"""The checks that are made before a run starts."""
