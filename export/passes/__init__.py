"""The export passes, a file each, in the order that `export.pipeline` runs them."""
