"""The files of the MIDAS data acquisition system."""
