"""Times vLLM's engine with mirgemm and without: ``python -m benchmarks.serve --help``."""
