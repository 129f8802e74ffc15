"""The records that a run stores beside its outputs, and the reading of a stored run."""
