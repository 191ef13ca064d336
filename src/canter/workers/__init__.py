"""A pool of workers, each with a batch of envs: processes, shared memory and supervision."""
