"""What a component is: its declaration, its code, and its place in the graph of a run."""
