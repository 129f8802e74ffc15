"""The outputs that a tap writes to: their contract, numbered files, and tables as Arrow."""
