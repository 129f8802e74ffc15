"""The benchmarks. Each checks its output, and docs/performance.md has their figures."""
