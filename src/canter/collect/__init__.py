"""Collecting experience: the rollout loop, what acts in it, and the `Collector`."""
