"""Mapping and path planning from class and depth images. Independent of networks and simulators."""
