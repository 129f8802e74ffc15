"""HADES list-mode data (HLD), read from files or TRB3 boards, and written to files."""
