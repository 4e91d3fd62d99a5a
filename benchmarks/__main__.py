"""The command behind `make bench`."""

from benchmarks.runner import main

main()
