"""CAEN CoMPASS list-mode files, as CSV or binary."""
