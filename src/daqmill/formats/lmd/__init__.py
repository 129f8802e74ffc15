"""GSI's list-mode data (LMD), in files and from or to MBS servers."""
