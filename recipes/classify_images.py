"""Finetune a vision transformer to classify images, with Lightning Fabric.

    python recipes/classify_images.py --data photos/

The folder has one subfolder of images per class. Without one, the data is the UCI handwritten
digits that ship with scikit-learn. normswap is the line that gives Fabric `NormSwap()`.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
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
from helpers import runs
from helpers.images import open_image


def read_images(folder: Path | None) -> tuple[list[Any], list[str]]:
    """Images or their paths, and each one's class."""
    if folder is None:
        digits = load_digits()
        images = [Image.fromarray((image * 15).astype(np.uint8)) for image in digits.images]
        return images, [str(digit) for digit in digits.target]
    if not folder.is_dir():
        sys.exit(f"error: {folder} is not a folder")
    visible = {
        path: path.relative_to(folder).parts[0]
        for subfolder in sorted(folder.iterdir())
        for path in sorted(subfolder.rglob("*"))
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    }
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = [path for path in visible if path.suffix.lower() in suffixes]
    if others := [path for path in visible if path.suffix.lower() not in suffixes]:
        print(f"note: {len(others)} files are no images that Pillow reads, such as {others[0]}")
    names = [visible[path] for path in paths]
    if len(paths) < 5 or len(set(names)) < 2:
        sys.exit(f"error: {folder} needs at least five images, in two or more subfolders")
    # A broken file should stop the run now, not at the step that draws it.
    for path in paths:
        open_image(path)
    return paths, names


def to_pixels(source: Any, size: int) -> torch.Tensor:
    """Scaled to [-1, 1], as the ViT checkpoints expect."""
    image = open_image(source) if isinstance(source, Path) else source
    array = np.array(image.convert("RGB").resize((size, size)))
    return torch.from_numpy(array).permute(2, 0, 1) / 127.5 - 1


def main(argv: list[str] | None = None) -> None:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/vit"))
    parser.add_argument("--steps", type=int, default=100 if gpu else 30)
    parser.add_argument("--batch-size", type=int, default=64 if gpu else 16)
    parser.add_argument("--size", type=int, default=224 if gpu else 64, help="pixels per side")
    options = parser.parse_args(argv)
    if min(options.steps, options.batch_size, options.size) < 1:
        parser.error("--steps, --batch-size and --size must be positive")

    L.seed_everything(0, verbose=False)
    images, names = read_images(options.data)
    counts = dict(sorted(Counter(names).items()))
    print(f"{len(images)} images in {len(counts)} classes: {counts}")
    classes = list(counts)
    labels = torch.tensor([classes.index(name) for name in names])
    held_out, train = torch.randperm(len(images)).tensor_split([min(len(images) // 5, 128)])

    fabric = L.Fabric(
        callbacks=[normswap.NormSwap()],
        accelerator="cuda" if gpu else "cpu",
        precision="bf16-mixed" if gpu else "32-true",
        devices=1,
    )
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.output).close()
    except OSError as error:
        sys.exit(f"error: cannot write to the folder {options.output}: {error}")
    try:
        vit = transformers.ViTForImageClassification.from_pretrained(
            options.model, id2label=dict(enumerate(classes)), ignore_mismatched_sizes=True
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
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
