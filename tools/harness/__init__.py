"""What the tests and the benchmarks both use to start real daqmill processes and to watch them."""
