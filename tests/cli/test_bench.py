import argparse
import functools
import json
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3

import normswap
from normswap.cli import _parser, bench, checkpointing, liger, main, models, quantization, timing
from normswap.cli.advice import advise
from normswap.cli.errors import UsageError
from normswap.cli.inputs import VARIED_BATCHES
from tests.folders import offline  # noqa: F401
from tests.models import build
from tests.support import DEVICE, needs_gpu

pytestmark = pytest.mark.usefixtures("offline")


def options(**changes):
    basic = {"batch_size": 2, "length": 8, "precision": "32-true", "compile": False, "rounds": 1}
    return argparse.Namespace(model="tiny", **(basic | changes))


def variants(family="qwen3", **changes):
    job = bench.Job.of(options(**changes))
    return bench.build_variants(bench.prepare(build(family), job), job)


def test_bench_times_a_step_or_says_that_there_is_no_gpu(tmp_path, capsys):
    build("qwen3").config.save_pretrained(tmp_path)
    status = main(["bench", str(tmp_path), "--length", "16", "--rounds", "2", "--json"])
    captured = capsys.readouterr()
    if DEVICE == "cpu":
        assert (status, "there is no GPU" in captured.err) == (2, True)
    else:
        assert set(json.loads(captured.out)["peak_gib"]) == {"stock", "patched", "ceiling"}


@pytest.mark.parametrize("family", ["llama", "bert", "t5", "vit", "whisper"])
def test_bench_makes_up_inputs_and_ends_with_advice(family):
    result = bench.measure(build(family), options())
    assert result["loss_difference"] < 1e-4
    assert set(json.loads(json.dumps(result))["milliseconds"]) == {"stock", "patched", "ceiling"}
    text = bench.render(result)
    assert text.splitlines()[-1].startswith(f"Advice: {result['advice']['choice']}.")
    assert ("length 8" in text) == (family != "vit")
    assert "checkpointing" not in text


@pytest.mark.parametrize(
    ("precision", "lora", "frozen", "trained", "computed"),
    [
        ("16-mixed", False, set(), torch.float32, torch.float16),
        ("16-mixed", True, {torch.float16}, torch.float32, torch.float16),
        ("bf16-mixed", True, {torch.bfloat16}, torch.float32, torch.bfloat16),
        ("bf16-true", True, {torch.bfloat16}, torch.bfloat16, torch.bfloat16),
    ],
)
def test_a_checkpointed_step_trains_the_right_weights(precision, lora, frozen, trained, computed):
    if lora:
        pytest.importorskip("peft")
    job = bench.Job.of(options(precision=precision, lora=lora, checkpointing=True))
    model = bench.prepare(build("qwen3"), job)
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == frozen
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {trained}

    training, calls = bench.Training(model, job), []
    variant = bench.build_variants(model, job).by_name["patched"]
    variant.model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda module, inputs, output: calls.append(output.dtype)
    )
    training.steps_of(variant)()
    assert calls == [computed] * 2
    moments = [state["exp_avg"] for state in training.optimizer.state.values()]
    assert len(moments) == len(training.trained)
    assert all(moment.isfinite().all() for moment in moments)
    # Adam's first moment is a tenth of the gradient, with the loss's scale taken out again.
    training.loss(model).backward()
    expected = torch.cat([0.1 * p.grad.flatten() for p in training.trained]).float()
    found = torch.cat([moment.flatten() for moment in moments]).float()
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_recompute_makes_the_patched_variant_save_less(monkeypatch):
    # Without a GPU, "auto" would run the original code, which has nothing to recompute.
    monkeypatch.setattr(bench, "patch", functools.partial(normswap.patch, kernel="triton"))

    def held_bytes(recompute):
        off = {"replay": False, "unpad": False}
        job = bench.Job.of(options(recompute=recompute, batch_size=1, length=4, **off))
        model = bench.prepare(build("llama", num_hidden_layers=1), job)
        patched = bench.build_variants(model, job).by_name["patched"].model
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = bench.Training(model, job).loss(patched)
        assert loss.requires_grad
        kind = "cpu" if DEVICE == "cpu" else "device"
        return sum(getattr(event, f"self_{kind}_memory_usage") for event in profile.events())

    assert held_bytes(recompute=True) < held_bytes(recompute=False)


@pytest.fixture
def compiled_matmuls(monkeypatch):
    """Has Dynamo's graphs run as they are, and holds the number of linear layers of each run."""
    runs = []

    def backend(graph, example_inputs):
        count = sum(node.target is nn.functional.linear for node in graph.graph.nodes)

        def run(*arguments):
            runs.append(count)
            return graph(*arguments)

        return run

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **_: compile_(code, backend=backend))
    torch.compiler.reset()
    yield runs
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "checkpointing"), [("stock", False), ("stock", True), ("patched", True)]
)
def test_compile_runs_each_block_as_one_graph(name, checkpointing, compiled_matmuls):
    job = bench.Job.of(options(compile=True, checkpointing=checkpointing))
    model = bench.prepare(build("llama"), job)
    training, by_name = bench.Training(model, job), bench.build_variants(model, job).by_name

    def gradients(name):
        return torch.autograd.grad(training.loss(by_name[name].model), training.trained)

    expected = gradients(f"{name}_eager")
    assert compiled_matmuls == []
    torch.testing.assert_close(gradients(name), expected, rtol=1e-4, atol=1e-5)
    # Two blocks of seven linear layers. A checkpoint runs each again in the backward.
    assert compiled_matmuls == [7] * (4 if checkpointing else 2)


@pytest.mark.exhaustive
def test_compile_covers_lora_with_dropout_at_every_length(compiled_matmuls):
    pytest.importorskip("peft")
    job = {"lora": True, "lora_dropout": 0.1, "checkpointing": True, "min_length": 3, "length": 16}
    # A limit that the variants together exceed, which `measure` must lift.
    with torch.compiler.config.patch(recompile_limit=1):
        result = bench.measure(build("qwen3"), options(compile=True, **job))
    assert result["loss_difference"] < 1e-4
    first_losses, steps = 2, 3 * (6 + 1 + (DEVICE != "cpu")) * VARIED_BATCHES
    assert compiled_matmuls == [3 * 7] * (2 * first_losses + 4 * steps)


def test_compile_keeps_the_keys_and_adds_the_eager_pair(monkeypatch):
    compiled = []
    monkeypatch.setattr(timing, "compile_blocks", compiled.append)
    result = bench.measure(build("llama"), options(compile=True))
    assert list(result["milliseconds"]) == [
        *("stock", "patched", "ceiling"),
        *("stock_eager", "patched_eager"),
    ]
    assert [bool(normswap.report(model).swapped) for model in compiled] == [False, True, False]
    assert "patched, compiled" in bench.render(result)


@pytest.mark.parametrize(
    ("flags", "expected"), [([], [None]), (["--no-replay"], [False]), (["--replay"], [False, True])]
)
def test_replay_is_left_at_its_default_turned_off_or_compared(flags, expected, monkeypatch):
    given, replay = [], _parser().parse_args(["bench", "any", *flags]).replay

    def patch(model, **keywords):
        given.append(keywords["replay"])
        return normswap.patch(model, **keywords)

    monkeypatch.setattr(bench, "patch", patch)
    result = bench.measure(build("llama"), options(replay=replay))
    assert given == expected
    assert ("replayed" in result["milliseconds"]) == bool(replay)
    has_line = replay or (replay is None and DEVICE == "cuda")
    assert ("of 2 blocks were replayed" in bench.render(result)) == bool(has_line)
    assert bool(result["replay_advice"]) == bool(has_line)


def test_compile_refuses_a_model_without_blocks():
    job = bench.Job.of(options(compile=True))
    with pytest.raises(UsageError, match="this model has none"):
        bench.build_variants(build("llama", num_hidden_layers=0), job)


def test_lora_dropout_reaches_every_adapter():
    pytest.importorskip("peft")
    job = bench.Job.of(options(lora=True, lora_dropout=0.25))
    model = bench.prepare(build("qwen3"), job)
    dropouts = [module for module in model.modules() if isinstance(module, nn.Dropout)]
    assert [(dropout.p, dropout.training) for dropout in dropouts] == [(0.25, True)] * 14


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_varied_batches_differ_in_length_and_ignore_their_padding(family):
    job = bench.Job.of(options(min_length=3, length=16))
    training = bench.Training(model := build(family), job)
    lengths = torch.stack([batch["attention_mask"].sum(1) for batch in training.batches])
    assert (lengths.min() >= 3, lengths.max()) == (True, 16)

    shapes = []
    model.register_forward_pre_hook(
        lambda _, args, inputs: shapes.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    training.steps_of(bench.Variant(model))()
    assert shapes == lengths.amax(1).tolist()
    assert len(set(shapes)) > 2

    before, first = training.loss(model), training.batches[0]
    padding = first["attention_mask"] == 0
    assert padding.any()
    first["input_ids"] = first["input_ids"].masked_fill(padding, 1)
    torch.testing.assert_close(training.loss(model), before)


def test_varied_batches_are_reported_by_the_step(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(timing, "seconds", lambda step, repeats: 0.002 * VARIED_BATCHES)
    result = bench.measure(build("llama"), options(min_length=3, lora=True, lora_dropout=0.05))
    assert result["milliseconds"]["stock"] == pytest.approx(2)
    assert result["loss_difference"] < 1e-4
    settings = "lengths 3 to 8 in 8 batches, 32-true, LoRA of rank 16, dropout 0.05"
    assert settings in bench.render(result)


def test_images_cannot_vary_in_length():
    with pytest.raises(UsageError, match="the model's input is `pixel_values`"):
        bench.measure(build("vit"), options(min_length=4))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lora-dropout", "0.1"], "add --lora"),
        (["--min-length", "600"], "--min-length is 600, above --length 512"),
    ],
)
def test_options_that_contradict_each_other_are_named(arguments, words, capsys):
    assert main(["bench", "any", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("dropout", ["1", "-0.1", "nan", "some"])
def test_a_dropout_must_be_a_probability(dropout, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "any", "--lora", "--lora-dropout", dropout])
    assert "must be at least 0 and below 1" in capsys.readouterr().err


def test_a_model_without_checkpointing_says_so():
    with pytest.raises(UsageError, match="cannot use --checkpointing"):
        variants("convnext", checkpointing=True)


class HubNorm(nn.Module):
    def forward(self, x):
        return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def hub_layers(model):
    forwards = [getattr(module.forward, "__func__", None) for module in model.modules()]
    return forwards.count(HubNorm.forward)


def test_stock_runs_the_hub_kernels_that_from_pretrained_would(tmp_path):
    pytest.importorskip("kernels")
    from tests.integrations.hub import local_hub

    (model := build("qwen3")).save_pretrained(tmp_path)
    with local_hub(DEVICE, RMSNorm=HubNorm):
        loaded = type(model).from_pretrained(tmp_path).to(DEVICE).train()
        by_name, hub = variants()
    assert hub_layers(by_name["stock"].model) == hub.layers == hub_layers(loaded)
    assert ("runs Hub kernels in 9 layers" in hub.note) == bool(hub.layers)
    assert len(normswap.report(by_name["patched"].model).swapped) == 9


def test_hub_kernels_that_do_not_load_are_in_no_variant(monkeypatch):
    if not transformers.utils.is_kernels_available():
        pytest.skip("transformers accepts no installed version of kernels")
    from tests.integrations.hub import local_hub

    model_class = type(build("qwen3"))
    turn_on = model_class.set_use_kernels

    def fail_late(model, *arguments, **keywords):
        turn_on(model, *arguments, **keywords)
        raise OSError("no network")

    monkeypatch.setattr(model_class, "set_use_kernels", fail_late)
    monkeypatch.setattr(bench.hub_kernels, "_are_on_by_default", lambda: True)
    with local_hub(DEVICE, RMSNorm=HubNorm):
        by_name, hub = variants()
    assert (hub.layers, "did not load (no network)" in hub.note) == (0, True)
    assert [hub_layers(variant.model) for variant in by_name.values()] == [0, 0, 0]


def test_hub_kernels_that_are_switched_off_are_said_to_be():
    assert variants().hub.note.startswith("Stock has no Hub kernels")


def test_liger_is_in_force_for_its_own_variant_alone():
    pytest.importorskip("liger_kernel")
    before = dict(vars(modeling_qwen3))
    by_name = variants(liger=True).by_name
    assert vars(modeling_qwen3) == before
    with by_name["liger"].context():
        assert modeling_qwen3.apply_rotary_pos_emb.__module__.startswith("liger_kernel.")
    assert vars(modeling_qwen3) == before
    for name, variant in by_name.items():
        block = variant.model.model.layers[0]
        parts = (variant.model, block.mlp, block.input_layernorm)
        is_ligers = {part.forward.__module__.startswith("liger_kernel.") for part in parts}
        assert is_ligers == {name == "liger"}


def test_liger_leaves_classes_and_torch_as_they_were(monkeypatch):
    patches = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    model = build("qwen3")

    def state():
        return nn.LayerNorm, nn.functional.cross_entropy, dict(vars(type(model)))

    def apply(model):
        nn.LayerNorm = nn.functional.cross_entropy = type(model).forward = type(model).new = print

    monkeypatch.setitem(patches.MODEL_TYPE_TO_APPLY_LIGER_FN, "qwen3", apply)
    before = state()
    with liger.Patch(model).active():
        assert {*state()[:2], type(model).forward, type(model).new} == {print}
    assert state() == before


def test_liger_names_what_is_missing(monkeypatch):
    pytest.importorskip("liger_kernel")
    with pytest.raises(UsageError, match="no patch for t5 models"):
        variants("t5", liger=True)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", None)
    with pytest.raises(UsageError, match="pip install liger-kernel"):
        variants(liger=True)


@needs_gpu
def test_liger_trains_to_the_same_loss():
    pytest.importorskip("liger_kernel")
    result = bench.measure(build("qwen3"), options(liger=True, checkpointing=True))
    assert result["loss"]["liger"] == pytest.approx(result["loss"]["stock"], rel=1e-3)
    assert "liger" in result["peak_gib"]


def compiled(stock, patched, stock_compiled, both):
    return {
        "stock_eager": stock,
        "patched_eager": patched,
        "stock": stock_compiled,
        "patched": both,
    }


@pytest.mark.parametrize(
    ("times", "peaks", "choice", "words"),
    [
        (
            {"stock": 100, "patched": 80},
            {},
            "patch",
            "1.25 times as fast as stock. Compiling was not",
        ),
        ({"stock": 100, "patched": 99}, {}, "neither", "1.01 times"),
        ({"stock": 100, "patched": 101}, {"stock": 10, "patched": 7}, "patch", "70% of the memory"),
        ({"stock": 100, "patched": 110}, {"stock": 10, "patched": 7}, "neither", "70% of the"),
        ({"stock": 100, "patched": 80, "liger": 50}, {}, "patch", "Liger does better: 2.00"),
        (compiled(100, 80, 60, 50), {}, "patch and compile", "2.00 times"),
        (compiled(100, 80, 50, 49.5), {}, "neither", "Compiling alone is 2.00 times"),
        (compiled(100, 50, 60, 49.5), {}, "patch", "Compiling adds nothing"),
        (compiled(100, 100, 120, 110), {}, "neither", "Compiling adds nothing"),
    ],
)
def test_the_advice_follows_the_measurements(times, peaks, choice, words):
    advice = advise(times, peaks)
    assert (advice.choice, words in advice.line) == (choice, True)


def test_4bit_trains_adapters_on_quantised_layers(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    build("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path)
    model = models.load_without_weights(str(tmp_path), False)
    four_bit = _parser().parse_args(["bench", "any", "--4bit"]).four_bit
    given = options(four_bit=four_bit, precision="bf16-mixed", checkpointing=True, min_length=4)
    result = bench.measure(model, given)
    states = [m.weight.quant_state for m in model.modules() if isinstance(m, bnb.nn.Linear4bit)]
    assert [(state.quant_type, state.nested) for state in states] == [("nf4", True)] * 14
    assert (
        sum(isinstance(m, sys.modules["peft"].tuners.lora.Linear4bit) for m in model.modules())
        == 14
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {"lora_" in name for name, p in model.named_parameters() if p.requires_grad} == {True}
    assert result["loss_difference"] < 2**-7 * result["loss"]["stock"]
    assert "LoRA of rank 16, 4-bit weights" in bench.render(result)


@pytest.mark.parametrize("fits", [True, False])
def test_checkpointing_is_weighed_against_none(fits, monkeypatch):
    def interleaved(steps, *_, **__):
        return {name: step() for name, step in steps.items()}

    def steps_of(training, variant):
        def step():
            is_checkpointed = bool(checkpointing.layers(variant.model))
            if not (fits or is_checkpointed):
                raise torch.OutOfMemoryError
            return 5.0 if is_checkpointed else 4.0

        return step

    monkeypatch.setattr(timing, "interleaved", interleaved)
    monkeypatch.setattr(bench.Training, "steps_of", steps_of)
    text = bench.render(bench.measure(build("llama"), options(checkpointing=True)))
    words = "is 1.25 times as fast" if fits else "runs out of GPU memory"
    assert f"Without checkpointing, the patched step {words}" in text


def test_4bit_leaves_the_layers_that_from_pretrained_leaves(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    build("t5").save_pretrained(tmp_path)
    model = models.load_without_weights(str(tmp_path), False)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=settings, device_map=DEVICE)
    quantization.to_4bit(model, torch.bfloat16, DEVICE)
    found, expected = (
        [name for name, layer in each.named_modules() if isinstance(layer, bnb.nn.Linear4bit)]
        for each in (model, loaded)
    )
    assert found == expected != []


def test_a_model_without_a_head_is_unpadded():
    result = bench.measure(build("qwen3").model, options(min_length=2, unpad=True, replay=False))
    assert "unpad: 2 taken" in result["report"]


def test_a_model_that_needs_a_second_input_is_refused_in_words():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    with pytest.raises(UsageError, match="the stock model does not run on generated inputs"):
        bench.measure(model.to(DEVICE), options())
