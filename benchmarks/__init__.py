"""Times the package's operations beside their peers. Run `python -m benchmarks --help`."""
