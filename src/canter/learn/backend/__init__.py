"""JAX itself: devices, compiling, and the array operations with their gradients."""
