"""The doctor, which examines an env by itself."""
