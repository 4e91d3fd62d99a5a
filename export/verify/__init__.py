"""Check an unpublished export against the original model, or against the former generation."""
