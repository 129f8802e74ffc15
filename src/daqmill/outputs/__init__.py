"""What the tap writes to, and how it is read back."""
