"""Action noise that is correlated in time (Eberhard et al., 2023; Hollenstein et al., 2024).

White noise cancels out within a few steps, so a system with inertia hardly moves. Coloured noise keeps pushing one way.
"""

import numpy as np

from canter.data.ragged import Array

_TAPS = 256  # Steps that are further apart than this are not correlated.


class ColoredNoise:
    """Filters standard normal noise so that its power falls as 1 / frequency ** beta. Each step stays standard normal.

    Args:
        rng: Draws the noise that stands for the steps before the first.
        shape: That of one step's noise.
    """

    def __init__(self, beta: float, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        lags = np.arange(1, _TAPS)
        kernel = np.cumprod([1, *((lags - 1 + beta / 2) / lags)])  # Fractional integration (Kasdin, 1995).
        self._kernel, self._past = kernel / np.linalg.norm(kernel), rng.standard_normal((_TAPS - 1, *shape))

    def filtered(self, white: Array) -> Array:
        """Gives the next steps' noise `[T, ...]`, from independent draws of that shape."""
        series = np.concatenate([self._past, white])
        self._past = series[len(white) :]
        spectrum = np.fft.rfft(series.T) * np.fft.rfft(self._kernel, len(series))
        return np.fft.irfft(spectrum, len(series)).T[_TAPS - 1 :]
