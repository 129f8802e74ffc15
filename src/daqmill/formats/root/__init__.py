"""ROOT files, with a TTree or an RNTuple."""
