"""From the colours that a picture or clip is tagged with to an ordinary screen's.

Tags are the numbers of ITU-T H.273. HDR, which phones record by default, follows ITU-R BT.2408:
its reference white stands for white, and highlights are compressed.
"""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

Convert = Callable[[Image.Image], Image.Image]
Curve = Callable[[np.ndarray], np.ndarray]  # from a signal to light, both with white at 1
Gamut = tuple[float, ...]  # x and y of white, red, green and blue

SRGB: Gamut = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_BT2020: Gamut = (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
_P3: Gamut = (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# The others are near enough to sRGB that players show them as they are.
_GAMUTS = {1: SRGB, 9: _BT2020, 11: _P3, 12: _P3}
LINEAR, PQ, HLG = 8, 16, 18

_WHITE_NITS = 203
# Light up to this share of white is kept as it is.
_KNEE = 0.5
_HDR_GAMMA = 2.4
_STEPS = 33


@functools.lru_cache(maxsize=16)
def from_tags(primaries: int, transfer: int, full_range: bool = True) -> Convert | None:
    """None where the signal is already a screen's."""
    hdr = {PQ: _pq, HLG: _hlg}.get(transfer)
    gamut = _GAMUTS.get(primaries, _BT2020 if hdr else SRGB)
    if (gamut, full_range) == (SRGB, True) and transfer not in (LINEAR, PQ, HLG):
        return None
    curve = hdr or (np.asarray if transfer == LINEAR else _srgb)

    def narrow(signal: np.ndarray) -> np.ndarray:
        return curve(((255 * signal - 16) / 219).clip(0, 1))

    return _converter(gamut, curve if full_range else narrow, hdr is not None)


@functools.lru_cache(maxsize=16)
def from_gamma(gamma: float, gamut: Gamut) -> Convert | None:
    """As a PNG states them. Most that do so mean sRGB."""
    usual_curve = not 0.1 <= gamma <= 10 or abs(gamma * 2.2 - 1) < 0.05
    if len(gamut) != len(SRGB) or min(gamut) <= 0 or np.allclose(gamut, SRGB, atol=0.015):
        gamut = SRGB
    if usual_curve and gamut == SRGB:
        return None
    return _converter(gamut, _srgb if usual_curve else lambda signal: signal ** (1 / gamma), False)


def _converter(gamut: Gamut, curve: Curve, hdr: bool) -> Convert:
    if gamut == SRGB and not hdr:  # each channel on its own, which is exact
        levels = (255 * _to_srgb(curve(np.arange(256) / 255))).round().astype(int).tolist()
        return lambda image: image.convert("RGB").point(3 * levels)
    signal = np.indices((_STEPS,) * 3).reshape(3, -1)[::-1].T / (_STEPS - 1)
    light = np.maximum(curve(signal) @ np.linalg.solve(_to_xyz(SRGB), _to_xyz(gamut)).T, 0)
    excess = np.maximum(light - _KNEE, 0)
    compressed = light - excess**2 / (excess + 1 - _KNEE)
    shown = compressed ** (1 / _HDR_GAMMA) if hdr else _to_srgb(light)
    table = ImageFilter.Color3DLUT(_STEPS, shown.astype(np.float32))
    return lambda image: image.convert("RGB").filter(table)


def _to_xyz(gamut: Gamut) -> np.ndarray:
    """Scaled so that white is (1, 1, 1), and so stays white."""
    x, y = np.reshape(gamut, (4, 2)).T
    white, colours = np.split(np.stack([x, y, 1 - x - y]) / y, [1], axis=1)
    return colours * np.linalg.solve(colours, white).T / white


def _srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_srgb(light: np.ndarray) -> np.ndarray:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _pq(signal: np.ndarray) -> np.ndarray:
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return 10_000 / _WHITE_NITS * ratio ** (8192 / 1305)


def _hlg(signal: np.ndarray) -> np.ndarray:
    """On BT.2100's reference screen of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 / _WHITE_NITS * scene * (scene @ [[0.2627], [0.6780], [0.0593]]) ** 0.2
