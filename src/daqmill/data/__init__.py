"""Events in memory: batches of tables, fragments, Awkward layouts, and compiled kernels."""
