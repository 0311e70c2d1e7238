"""The exception for invalid input to this package. This module does not import torch."""


class AgentError(ValueError):
    """A checkpoint or a setting is invalid, or training diverged."""
