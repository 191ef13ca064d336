"""An env batch of the user's envs, stepping into arrays."""
