"""A block of the user's envs, stepping into arrays."""
