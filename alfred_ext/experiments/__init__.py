"""Multi-run experiments: the pipeline, comparisons over seeds, and benchmarks."""
