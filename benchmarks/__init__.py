"""Times mirgemm beside its peers: ``python -m benchmarks --help``."""
