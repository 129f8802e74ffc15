"""From the configuration to a checked graph of components, and from that to stages."""
