"""From a network's outputs to actions."""
