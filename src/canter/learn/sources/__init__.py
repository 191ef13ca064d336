"""Where experience waits between sampling and learning, and how minibatches are drawn from it."""
