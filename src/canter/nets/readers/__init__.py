"""From the fields of an observation to features."""
