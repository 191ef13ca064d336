"""Deciding a run's settings before it is built: a pilot measures the env, and a pure function makes the plan."""
