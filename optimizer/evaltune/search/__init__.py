"""The loop, its proposers, the race and the gate. Knows nothing of Ray, YAML, HTTP or printing."""
