"""Where an env's own time goes, from a sample of its calls that are traced line by line."""
