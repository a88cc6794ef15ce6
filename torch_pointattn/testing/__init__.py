"""What the self-check, the benchmarks and the tests share. None of it is a stable interface."""
