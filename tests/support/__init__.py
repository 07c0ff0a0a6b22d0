"""What the tests share: data, the reference, comparisons and kernel selection."""
