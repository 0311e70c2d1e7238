"""Simulators, and ALFRED's action, goal and reward rules."""

from alfred_ext.worlds.factory import get_world_spec, open_world, resolve_world

__all__ = ["get_world_spec", "open_world", "resolve_world"]
