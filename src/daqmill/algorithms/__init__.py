"""The built-in components, which a configuration names with `use`."""
