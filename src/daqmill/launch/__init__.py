"""Starting services: the check before a run, the supervisor, the private broker and scaling."""
