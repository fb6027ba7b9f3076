"""The graph that the passes work on, and the engine that changes it. Private."""
