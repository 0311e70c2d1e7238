"""Throughput benchmarks of the aligner, the agent and feature extraction."""
