"""Playing policies and scoring them, for a trainer or from a stored run. This does not import JAX."""
