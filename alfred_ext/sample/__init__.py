"""A dataset in ALFRED's format, generated in the replica's box rooms."""

from alfred_ext.sample.dataset import DEFAULT_SIZE, built_in_sample, true_spans, write_sample

__all__ = ["DEFAULT_SIZE", "built_in_sample", "true_spans", "write_sample"]
