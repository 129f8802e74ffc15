"""Starting services: in this process, or as supervised processes with a broker."""
