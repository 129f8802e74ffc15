"""From the rows of sources to events and timeslices."""
