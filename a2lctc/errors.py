"""The exception type of this package."""


class AlignmentError(ValueError):
    """An episode, a setting or a model file is invalid."""
