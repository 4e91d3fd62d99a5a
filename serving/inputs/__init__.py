"""From what callers send to checked arrays. Nothing reaches a kernel except through here."""
