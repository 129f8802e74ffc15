"""Where rows come from: what a source promises, and the transports that bring its bytes."""
