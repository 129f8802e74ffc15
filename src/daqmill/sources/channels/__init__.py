"""Channel tables, which give each channel of a source a time offset, a switch and constants.

`table` applies a table to hits, and `file` reads and writes it. Only `file` needs the libraries
that read text, which are slow to import.
"""
