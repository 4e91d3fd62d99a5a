"""What every other package uses: the errors, sizes in bytes, and the encodings of text files."""
