"""What follows each round: findings, checkpoints and logs."""
