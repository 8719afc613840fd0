"""Train LoRA adapters for Stable Diffusion on a folder of images, with diffusers.

    python recipes/finetune_diffusion.py --data photos/ --prompt "a photo of my dog"

An image's caption is the .txt file of the same name, or else --prompt. Without a folder, the data
is the two photographs that ship with scikit-learn. normswap is the line `normswap.patch(models)`.

Images are cropped to their middle square. Hidden files are left out, and other files that are no
images are pointed out. SDXL and Flux are refused.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import peft
import torch
from diffusers.training_utils import cast_training_params
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, RandomSampler
from tqdm import tqdm

import normswap
from helpers import runs
from helpers.images import open_image


def read_examples(folder: Path | None, prompt: str, encoding: str) -> list[tuple[Any, str]]:
    """Images or their paths, each with its caption."""
    if folder is None:
        from sklearn.datasets import load_sample_image

        captions = {"china.jpg": "a photo of a pagoda", "flower.jpg": "a photo of a flower"}
        return [(Image.fromarray(load_sample_image(name)), text) for name, text in captions.items()]
    if not folder.is_dir():
        sys.exit(f"error: {folder} is not a folder")
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    examples = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part[0] == "." for part in path.relative_to(folder).parts)
        if hidden or not path.is_file() or path.suffix == ".txt":
            continue
        if path.suffix.lower() not in suffixes:
            print(f"note: {path} is no image that Pillow reads")
            continue
        # A broken file should stop the run now, not at the step that draws it.
        open_image(path)
        beside = path.with_suffix(".txt")
        try:
            caption = beside.read_text(encoding).strip() if beside.exists() else prompt
        except (OSError, LookupError, UnicodeError) as error:
            sys.exit(f"error: cannot read {beside}: {error}; save it as UTF-8, or see --encoding")
        if not caption:
            sys.exit(f"error: {path} has no caption; write it in {beside.name}, or give --prompt")
        examples.append((path, caption))
    if not examples:
        sys.exit(f"error: {folder} holds no images")
    return examples


class Squares(Dataset):
    """The middle of each image, scaled to [-1, 1], and its caption."""

    def __init__(self, examples: list[tuple[Any, str]], size: int) -> None:
        self.examples, self.size = examples, size

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        source, caption = self.examples[index]
        image = open_image(source) if isinstance(source, Path) else source
        array = np.array(ImageOps.fit(image.convert("RGB"), (self.size, self.size)))
        return torch.from_numpy(array).permute(2, 0, 1).contiguous() / 127.5 - 1, caption


def load_pipeline(name: str, dtype: torch.dtype) -> Any:
    try:
        kind = diffusers.DiffusionPipeline.load_config(name)["_class_name"]
        if kind != "StableDiffusionPipeline":
            sys.exit(f"error: {name} is a {kind}; this recipe trains a StableDiffusionPipeline")
        return diffusers.StableDiffusionPipeline.from_pretrained(
            name, torch_dtype=dtype, safety_checker=None, requires_safety_checker=False
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {name}: {str(error).splitlines()[0]}")


def denoising_loss(pipeline: Any, schedule: Any, pixels: torch.Tensor, captions: Any) -> Any:
    vae, device = pipeline.vae, pipeline.device
    with torch.no_grad():
        latents = vae.encode(pixels.to(device, vae.dtype)).latent_dist.sample()
        latents = latents * vae.config.scaling_factor
        text, _ = pipeline.encode_prompt(list(captions), device, 1, False)
    noise = torch.randn_like(latents)
    times = torch.randint(schedule.config.num_train_timesteps, (len(latents),), device=device)
    target = {
        "epsilon": noise,
        "sample": latents,
        "v_prediction": schedule.get_velocity(latents, noise, times),
    }[schedule.config.prediction_type]
    with torch.autocast(device.type, vae.dtype, enabled=vae.dtype != torch.float32):
        predicted = pipeline.unet(schedule.add_noise(latents, noise, times), times, text).sample
    return torch.nn.functional.mse_loss(predicted.float(), target.float())


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5", help="or a folder")
    add("--data", type=Path, help="a folder of images")
    add("--prompt", default="", help="the caption of each image without a .txt file")
    add("--encoding", default="utf-8-sig", help="of the captions, such as utf-16 or cp1252")
    add("--output", type=Path, help="by default outputs/diffusion, or outputs/diffusion-stock")
    add("--steps", type=int, default=200 if gpu else 10)
    add("--batch-size", type=int, default=4 if gpu else 1)
    add("--size", type=int, help="pixels per side; by default the model's own")
    add("--learning-rate", type=float, default=1e-4)
    add("--rank", type=int, default=8, help="of the adapters")
    add("--stock", action="store_true", help="leave normswap out, to compare")
    options = parser.parse_args(argv)
    for name in ("steps", "batch_size", "size", "learning_rate", "rank"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    options.output = options.output or Path("outputs/diffusion" + "-stock" * options.stock)
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    torch.manual_seed(0)
    examples = read_examples(options.data, options.prompt, options.encoding)
    runs.prepare_output(options, checkpoints={})
    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu and torch.cuda.is_bf16_supported(False) else torch.float32
    pipeline = load_pipeline(options.model, dtype).to("cuda" if gpu else "cpu")
    unet, factor = pipeline.unet, pipeline.vae_scale_factor
    size = options.size or unet.config.sample_size * factor
    if size % factor:
        sys.exit(f"error: --size must be a multiple of {factor} for this model")
    print(f"{len(examples)} images, at {size} pixels a side")

    models = torch.nn.ModuleDict({"unet": unet, "vae": pipeline.vae, "text": pipeline.text_encoder})
    models.requires_grad_(False)
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    unet.add_adapter(
        peft.LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=attention)
    )
    cast_training_params(unet.train(), torch.float32)
    if not options.stock:
        normswap.patch(models)

    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=options.learning_rate, fused=True)
    schedule = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config)
    draws = RandomSampler(examples, num_samples=options.steps * options.batch_size)
    losses, seconds = [], []
    for batch in tqdm(DataLoader(Squares(examples, size), options.batch_size, sampler=draws)):
        start = time.perf_counter()
        loss = denoising_loss(pipeline, schedule, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)

    adapters = peft.get_peft_model_state_dict(unet)
    pipeline.save_lora_weights(
        options.output, diffusers.utils.convert_state_dict_to_diffusers(adapters)
    )
    # The first quarter holds the compilation.
    timed = seconds[len(seconds) // 4 + 1 :]
    speed = options.batch_size * len(timed) / sum(timed) if timed else float("nan")
    peak = runs.peak_gib()
    metrics = {"images_per_second": speed, "peak_gib": peak, "losses": losses}
    (options.output / "metrics.json").write_text(json.dumps(metrics))
    print(f"\n{normswap.report(models)}\n")
    print(f"{speed:,.1f} images per second, {peak:.2f} GiB at the peak\nsaved to {options.output}")


if __name__ == "__main__":
    main()
