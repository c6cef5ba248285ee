"""HDR clips, which phones record by default, brought to the range of an ordinary screen.

It follows ITU-R BT.2408: HDR's reference white stands for white, and highlights are compressed.
"""

import numpy as np
from av.video.reformatter import ColorTrc
from PIL import ImageFilter

_WHITE_NITS = 203
# Light up to this share of white is kept as it is.
_KNEE = 0.5
_GAMMA = 2.4
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_STEPS = 33


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return 10_000 * ratio ** (8192 / 1305)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On BT.2100's reference screen of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ [[0.2627], [0.6780], [0.0593]]) ** 0.2


_NITS = {int(ColorTrc.SMPTE2084): _pq_nits, int(ColorTrc.ARIB_STD_B67): _hlg_nits}


def tone_map(transfer: int) -> ImageFilter.Color3DLUT | None:
    """For RGB with BT.2020's primaries. None unless `transfer` is one of HDR's."""
    if transfer not in _NITS:
        return None
    signal = np.indices((_STEPS,) * 3).reshape(3, -1)[::-1].T / (_STEPS - 1)
    light = np.maximum(_NITS[transfer](signal) @ _TO_BT709.T / _WHITE_NITS, 0)
    excess = np.maximum(light - _KNEE, 0)
    light -= excess**2 / (excess + 1 - _KNEE)
    return ImageFilter.Color3DLUT(_STEPS, (light ** (1 / _GAMMA)).astype(np.float32))
