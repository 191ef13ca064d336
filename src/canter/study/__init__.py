"""Many runs as one study: tuning settings with Optuna."""
