"""How many workers each pool has on Kubernetes."""
