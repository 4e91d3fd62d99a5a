"""What every other package uses: the errors, and sizes in bytes."""
