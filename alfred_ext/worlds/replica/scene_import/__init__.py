"""Convert AI2-THOR's Unity project into the replica's rooms, meshes and textures."""
