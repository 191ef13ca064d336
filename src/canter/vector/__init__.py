"""The vector envs that stand in for other libraries' vector envs."""
