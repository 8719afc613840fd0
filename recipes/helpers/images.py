"""Opening an image file."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def open_image(path: Path) -> Image.Image:
    """As a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    if image.mode in ("I", "F"):
        sys.exit(f"error: {path} has 32-bit pixels, whose range is unknown; save it in 8 or 16")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA"))
