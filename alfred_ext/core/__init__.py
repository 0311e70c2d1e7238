"""ALFRED-independent infrastructure: files, run directories, fingerprints and processes."""
