"""Reinforcement learning at the speed of your own Python environment."""

import lazy_loader

__version__ = "0.1.0"

# `__init__.pyi` lists the names. Each loads on first use, so workers and users of a stored policy never import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
