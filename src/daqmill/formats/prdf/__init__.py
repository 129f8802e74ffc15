"""The PHENIX raw data format (PRDF), for reading and writing."""
