"""From the user's model to a graph over plain tensors, with one op for each lookup."""
