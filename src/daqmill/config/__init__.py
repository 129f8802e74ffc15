"""The configuration of a run: its schema, its units, and how it is read."""
