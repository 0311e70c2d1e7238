"""A CPU simulator of ALFRED's rooms with the AI2-THOR API."""

from alfred_ext.worlds.replica.controller import Replica

__all__ = ["Replica"]
