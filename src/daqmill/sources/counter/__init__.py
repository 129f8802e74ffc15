"""A source's trigger or time counter: how it is unwrapped, and how its values become keys."""
