"""The one loop that runs every algorithm, with evaluation, checkpoints and logs."""
