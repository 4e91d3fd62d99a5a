"""The user's model, made fit to capture: a copy with stand-ins for its tables, over plain tensors."""
