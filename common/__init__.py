"""What every other package uses: the errors, sizes in bytes, and the decoding of text files."""
