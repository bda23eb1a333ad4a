"""The planner: it searches descriptors on sampled shapes, and writes the registry and its model."""
