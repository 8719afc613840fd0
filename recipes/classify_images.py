"""Finetune a vision transformer to classify images, with Lightning Fabric.

    python recipes/classify_images.py --data photos/

The folder has one subfolder of images per class. Without one, the data is the UCI handwritten
digits that ship with scikit-learn. normswap is the line that gives Fabric `NormSwap()`.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_digits
from tqdm import trange

import normswap


def read_images(folder: Path | None) -> tuple[list[Any], list[str]]:
    """Images or their paths, and each one's class."""
    if folder is None:
        digits = load_digits()
        images = [Image.fromarray((image * 15).astype(np.uint8)) for image in digits.images]
        return images, [str(digit) for digit in digits.target]
    suffixes = Image.registered_extensions()
    paths = sorted(p for p in folder.glob("*/[!.]*") if p.suffix.lower() in suffixes)
    if len(paths) < 5 or len({path.parent for path in paths}) < 2:
        sys.exit(f"error: {folder} needs at least five images, in two or more subfolders")
    return paths, [path.parent.name for path in paths]


def to_pixels(source: Any, size: int) -> torch.Tensor:
    """Scaled to [-1, 1], as the ViT checkpoints expect."""
    try:
        image = Image.open(source) if isinstance(source, Path) else source
        array = np.array(image.convert("RGB").resize((size, size)))
    except OSError as error:
        sys.exit(f"error: cannot read {source}: {error}")
    return torch.from_numpy(array).permute(2, 0, 1) / 127.5 - 1


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", default="outputs/vit")
    parser.add_argument("--steps", type=int, default=100 if gpu else 30)
    parser.add_argument("--batch-size", type=int, default=64 if gpu else 16)
    parser.add_argument("--size", type=int, default=224 if gpu else 64, help="pixels per side")
    options = parser.parse_args()

    L.seed_everything(0, verbose=False)
    images, names = read_images(options.data)
    classes = sorted(set(names))
    labels = torch.tensor([classes.index(name) for name in names])
    held_out, train = torch.randperm(len(images)).tensor_split([min(len(images) // 5, 128)])

    fabric = L.Fabric(
        callbacks=[normswap.NormSwap()],
        accelerator="cuda" if gpu else "cpu",
        precision="bf16-mixed" if gpu else "32-true",
        devices=1,
    )
    vit = transformers.ViTForImageClassification.from_pretrained(
        options.model, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
    )
    model, optimizer = fabric.setup(vit, torch.optim.AdamW(vit.parameters(), lr=1e-4))

    def run(indices: torch.Tensor) -> Any:
        pixels = torch.stack([to_pixels(images[index], options.size) for index in indices])
        batch = fabric.to_device({"pixel_values": pixels, "labels": labels[indices]})
        return model(**batch, interpolate_pos_encoding=True)

    @torch.no_grad()
    def accuracy() -> float:
        model.eval()
        return (run(held_out).logits.argmax(-1).cpu() == labels[held_out]).float().mean().item()

    before = accuracy()
    model.train()
    for _ in trange(options.steps):
        fabric.backward(run(train[torch.randint(len(train), (options.batch_size,))]).loss)
        optimizer.step()
        optimizer.zero_grad()
    print(f"{normswap.report(vit)}\naccuracy: {before:.3f} before, {accuracy():.3f} after")
    vit.save_pretrained(options.output)


if __name__ == "__main__":
    main()
