"""The services of a run: SEB, controller, ATP, the other workers, and tap. None imports another."""
