"""Speed and memory beside the compiled formulas; see ``python -m benchmarks --help``."""
