"""Messages and payloads as bytes."""
