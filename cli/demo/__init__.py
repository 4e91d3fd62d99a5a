"""tierserve demo: from ratings to a live endpoint. model.py is the part to copy."""
