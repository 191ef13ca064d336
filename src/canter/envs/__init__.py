"""The user's envs, stepped in batches into arrays."""
