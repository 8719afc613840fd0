"""The image classifier and the diffusion recipe."""

import re

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from recipes import classify_images
from recipes.helpers.images import open_image
from tests.folders import offline, save_model, save_pipeline  # noqa: F401
from tests.recipes.runs import assert_ran_on_triton, assert_same_losses, run

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def finetune_diffusion():
    pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    from recipes import finetune_diffusion

    return finetune_diffusion


@pytest.fixture(params=["classify_images", "finetune_diffusion"])
def recipe(request):
    name = request.param
    return classify_images if name == "classify_images" else request.getfixturevalue(name)


@pytest.fixture
def photos(tmp_path):
    for name, colour in [("red", "red"), ("blue", "blue"), (".ipynb_checkpoints", "red")]:
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (20 + number, 20), colour).save(folder / f"{number}.png")
    return tmp_path / "photos"


def test_the_classifier_learns_and_leaves_out_hidden_folders(photos, tmp_path, capsys):
    model = save_model(tmp_path / "vit", "vit")
    arguments = ["--model", model, "--data", photos, "--size", 16, "--output", tmp_path / "out"]
    classify_images.main([*map(str, arguments), "--steps", "100", "--batch-size", "8"])
    printed = capsys.readouterr().out
    assert "20 images in 2 classes: {'blue': 10, 'red': 10}" in printed
    before, after = map(float, re.search(r"accuracy: (\S+) before, (\S+) after", printed).groups())
    assert before < after == 1
    assert "norms: 0 taken, 3 left" in printed
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_the_default_images_are_the_ten_digits():
    images, names = classify_images.read_images(None)
    assert sorted(set(names)) == list("0123456789")
    assert classify_images.to_pixels(images[0], 16).shape == (3, 16, 16)


@pytest.mark.usefixtures("on_triton")
@pytest.mark.exhaustive
def test_diffusion_trains_as_stock_does_and_its_adapters_load(finetune_diffusion, tmp_path, capsys):
    model = save_pipeline(tmp_path / "pipeline")
    arguments = ["--model", model, "--steps", 2, "--batch-size", 1, "--learning-rate", 0.01]
    stock = run(finetune_diffusion, *arguments, "--stock", output=tmp_path / "stock")
    ours = run(finetune_diffusion, *arguments, output=tmp_path / "ours")
    assert_ran_on_triton(capsys.readouterr().out.replace("not run yet", "the VAE's decoder"))
    assert_same_losses(ours, stock)
    assert min(ours["images_per_second"], ours["peak_gib"]) > 0
    with pytest.raises(SystemExit, match="holds a patched run"):
        run(finetune_diffusion, *arguments, "--stock", output=tmp_path / "ours")

    pipeline = finetune_diffusion.load_pipeline(model, torch.float32)
    pipeline.load_lora_weights(tmp_path / "ours", weight_name="pytorch_lora_weights.safetensors")
    learned = [p for name, p in pipeline.unet.named_parameters() if "lora_B" in name]
    assert len(learned) == 8
    assert all(p.any() for p in learned)


def test_captions_come_from_files_or_the_prompt(finetune_diffusion, photos):
    (photos / "blue" / "0.txt").write_text("a blue café\n", "utf-8-sig")
    examples = finetune_diffusion.read_examples(photos, "a colour", "utf-8-sig")
    assert [caption for _, caption in examples] == ["a blue café"] + ["a colour"] * 19
    with pytest.raises(SystemExit, match=r"1\.png has no caption"):
        finetune_diffusion.read_examples(photos, "", "utf-8-sig")


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100, 255)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert open_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255, 255)

    white_on_the_left, exif = np.zeros((8, 16), np.uint8), Image.Exif()
    white_on_the_left[:, :8], exif[ExifTags.Base.Orientation] = 255, 6
    Image.fromarray(white_on_the_left).save(tmp_path / "turned.jpg", exif=exif)
    upright = np.asarray(open_image(tmp_path / "turned.jpg"))[..., 0]
    assert np.array_equal(upright > 127, white_on_the_left.T > 127)


def test_bad_arguments_are_named_before_training(recipe, photos, tmp_path):
    def refuses(message, data=photos, output=tmp_path / "out"):
        arguments = ["--model", "no/such-model", "--data", str(data), "--output", str(output)]
        with pytest.raises(SystemExit, match=message):
            recipe.main(arguments + ["--prompt", "a"] * (recipe is not classify_images))

    refuses("cannot load no/such-model")
    refuses("cannot write to the folder", output=photos / "red" / "0.png")
    refuses("missing is not a folder", data=tmp_path / "missing")
    (broken := photos / "red" / "9.png").write_bytes(broken.read_bytes()[:50])
    refuses(r"cannot read .*9\.png")
