"""What a run stores beside its outputs, and how a stored run is read and replayed."""
