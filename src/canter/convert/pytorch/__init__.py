"""A PyTorch module as an encoder. Only `tracing` imports PyTorch, so workers can run one without it."""
