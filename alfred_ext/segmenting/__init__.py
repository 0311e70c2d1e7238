"""Alignment of ALFRED corpora and episode files: model selection, metrics, storage and corrections."""
