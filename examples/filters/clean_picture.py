"""Removes salt-and-pepper noise from a picture, and saves before.png and after.png. It needs matplotlib.

With `--gpu` it runs on CuPy. Give it a picture of your own, or it draws one.
"""

import argparse

import ferrostat.numpy
import numpy as np
from matplotlib import image
from numpy.typing import NDArray

Picture = NDArray[np.uint8]


def drawn() -> Picture:
    """Coloured discs with sharp edges, on a smooth background."""
    y, x = np.mgrid[:480, :640]
    picture = np.stack([40 + x // 4, 60 + y // 3, 200 - x // 5], axis=-1)
    rng = np.random.default_rng(1)
    for row, column, radius in rng.integers((0, 0, 20), (480, 640, 90), (14, 3)):
        picture[np.hypot(y - row, x - column) < radius] = rng.integers(0, 256, 3)
    return picture.astype(np.uint8)


def loaded(path: str) -> Picture:
    picture = image.imread(path)
    picture = picture[..., :3] if picture.ndim == 3 else picture
    return picture if picture.dtype == np.uint8 else (picture * 255).round().astype(np.uint8)


def cleaned(noisy: Picture, on_gpu: bool) -> Picture:
    """Each colour is filtered by itself."""
    if not on_gpu:
        return ferrostat.numpy.median_filter(noisy, size=5, axes=(0, 1))
    import cupy
    from ferrostat.cupy import median_filter

    return median_filter(cupy.asarray(noisy), size=5, axes=(0, 1)).get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    clean = loaded(options.picture) if options.picture else drawn()
    chance = np.random.default_rng(0).random(clean.shape)
    noisy = np.where(chance < 0.1, 0, np.where(chance > 0.9, 255, clean)).astype(np.uint8)
    for name, picture in [("before.png", noisy), ("after.png", cleaned(noisy, options.gpu))]:
        image.imsave(name, picture, cmap="gray", vmin=0, vmax=255)
        error = np.mean((picture - clean.astype(float)) ** 2)
        print(f"{name}: peak signal-to-noise ratio {10 * np.log10(255**2 / error):.1f} dB")


if __name__ == "__main__":
    main()
