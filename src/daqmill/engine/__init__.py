"""The engine that hosts services in a process, and the buses and transports between processes."""
