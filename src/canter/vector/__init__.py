"""The faces that stand in for other libraries' vector envs."""
