"""Models and storage for visual input: feature extractors, the feature store and the mask detector."""
