"""Algorithms, and the population of policies that they update. Importing any module here imports JAX."""
