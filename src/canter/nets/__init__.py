"""Networks as pure functions of their parameters. One definition serves NumPy and JAX."""
