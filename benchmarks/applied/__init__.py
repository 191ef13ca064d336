"""Eight published envs from real trades, each with `make()` and the `rule` that an engineer would write."""
