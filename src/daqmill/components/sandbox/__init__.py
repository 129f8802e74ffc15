"""Protection against user code that crashes or hangs its process."""
