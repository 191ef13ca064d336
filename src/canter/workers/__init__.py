"""A pool of workers, each with an env batch of envs: processes, shared memory and supervision."""
