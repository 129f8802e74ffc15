"""Tables of hits that another program has decoded, as CSV, Parquet, Arrow, ROOT or HDF5."""
