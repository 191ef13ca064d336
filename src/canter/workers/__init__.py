"""A pool of workers, each with a block of envs: processes, shared memory and supervision."""
