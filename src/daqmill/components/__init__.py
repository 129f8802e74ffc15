"""The component model: user code, its wiring, and the stages that run it."""
