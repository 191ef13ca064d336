"""One HTML page about a stored run. This does not import JAX."""
