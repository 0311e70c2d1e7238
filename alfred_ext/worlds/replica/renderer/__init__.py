"""A software rasterizer with Unity's standard shader, for both room geometries."""
