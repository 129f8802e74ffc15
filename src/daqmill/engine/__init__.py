"""The host of the services, and its two buses."""
