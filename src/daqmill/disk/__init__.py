"""Files and directories: durable writes, memory maps, locks, and where a run keeps things."""
