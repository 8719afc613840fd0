"""`python -m benchmarks.job`, on tiny models."""

import math
import statistics
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import store
from benchmarks.job import __main__ as command
from benchmarks.job import agreement, batches, floor, schedule, tables
from benchmarks.job.jobs import JOBS
from benchmarks.job.stages import Stage
from normswap.cli import timing
from normswap.replay.reasons import ReplayReason
from normswap.unpad.packing import bucket
from tests.job_rows import failed, timed

LORA, UNPADDED, QLORA, _, FULL, SINGLE, DPO, PACKED, BERT, VIT, SMOL = JOBS


def label(job):
    return job.label


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    (folder := tmp_path / "results").mkdir()
    monkeypatch.setattr(store, "RESULTS", folder)
    return folder


@pytest.fixture
def run(tmp_path, capsys):
    def run(*arguments):
        status = command.main(["--tiny", "--logs", str(tmp_path / "logs"), *arguments])
        return status, capsys.readouterr().out.partition("\n\n")[2]

    return run


@pytest.fixture
def measure():
    for library in ("trl", "lightning", "bitsandbytes"):
        pytest.importorskip(library)
    from benchmarks.job import measure

    return measure


def fake_unsloth(folder, code):
    (folder / "unsloth.py").write_text(code)
    return "--unsloth-path", str(folder)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("measure")
def test_a_tiny_job_is_measured_beside_a_peer_that_fails(run, tmp_path, results):
    broken = fake_unsloth(tmp_path, "raise ImportError('needs another TRL')")
    status, out = run("--only", "batch 1", "--peers", "Unsloth", "normswap", *broken)
    assert "Unsloth: FAILED: ImportError: needs another TRL, while importing" in out
    assert out.count("FAILED") == 1
    assert "normswap: wall " in out
    assert "its losses are not checked" in out
    assert (status, list(results.iterdir())) == (1, [])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("measure")
@pytest.mark.parametrize(
    ("job", "peer"),
    [(LORA, "compiled"), (QLORA, "normswap"), (BERT, "normswap")],
    ids=["LoRA", "QLoRA", "BERT"],
)
def test_the_peers_train_to_the_losses_of_stock(run, job, peer):
    status, out = run("--only", job.label, "--peers", "stock", peer, "--timeout", "900")
    assert (status, out.count("agrees with stock")) == (0, 1), out
    assert "includes compiling" not in out


@pytest.mark.exhaustive
@pytest.mark.usefixtures("measure")
def test_a_job_is_timed_from_its_start(run):
    status, out = run("--only", "BERT", "--from-start", "100", "--peers", "stock", "normswap")
    assert (status, out.count("agrees with stock")) == (0, 1), out
    assert (out.count("warm-up 0.0 s"), out.count("pool at step 100")) == (2, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("peer", "bf16", "words"), [("stock", False, "without autocast"), ("compiled", True, "eagerly")]
)
def test_a_peer_that_is_not_what_it_says_is_never_timed(
    peer, bf16, words, measure, tmp_path, monkeypatch
):
    monkeypatch.setitem(measure.in_trl._TRL_DEFAULTS, "bf16", bf16)
    monkeypatch.setattr(measure.timing, "compile_blocks", lambda model: model)
    told = []
    link = SimpleNamespace(finish=lambda stage, **figures: told.append(stage))
    # `measure` raises the limit for its whole process; leaving the patch puts it back.
    with torch.compiler.config.patch(recompile_limit=8), pytest.raises(RuntimeError, match=words):
        measure.measure(LORA.tiny(), peer, link, tmp_path)
    assert told == [Stage.REHEARSED]


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", [LORA, DPO, PACKED, BERT, SMOL], ids=label)
def test_the_model_gets_the_tokens_that_are_counted(job, measure, tmp_path):
    job, seen = job.tiny(), []
    run = measure.build(job, "stock", batches.plan(job).timed, tmp_path)

    def count(module, inputs):
        if torch.is_grad_enabled():
            seen.append(int(inputs[0].count_nonzero()))

    run.model.get_input_embeddings().register_forward_pre_hook(count)
    run.train(after_step=lambda: None)
    assert seen == [sum(batch) for batch in run.batches]


@pytest.mark.parametrize("job", [LORA, FULL, BERT], ids=label)
def test_the_floor_counts_the_matmuls_of_a_batch_without_padding(job):
    pytest.importorskip("peft")
    from benchmarks.job import data

    job, length = job.tiny(), 64
    model = data.model(job).float()
    model.set_attn_implementation("eager")
    model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        model(torch.full((1, length), 5, device=data.DEVICE)).logits.sum().backward()
    counted = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    # Eager attention computes the masked half too.
    needed = sum(counted.values()) - (0 if job.model == BERT.model else counted["aten.bmm"] / 2)
    assert floor.flops(job, model.config, [length]) == pytest.approx(needed, rel=0.01)


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("import threading; threading.Event().wait()", "0.2", "no result in 0.2 s"),
        ("import os; os._exit(7)", "600", "its process ended with status 7"),
    ],
)
def test_a_peer_that_hangs_or_dies_is_given_up(run, tmp_path, code, timeout, reason):
    peer = "--peers", "Unsloth", *fake_unsloth(tmp_path, code)
    status, out = run("--only", "full", "--timeout", timeout, *peer)
    assert (status, f"FAILED: {reason}" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "70B"], "match none of"),
        (["--only", "("], "no regular expression"),
        (["--peers", "stock=("], "no regular expression"),
        (["--peers", "ours"], "takes only"),
        (["--turns", "1"], "from 2 to 50"),
        (["--peers", "replay"], "takes only"),
        (["--from-start"], "times one job"),
        (["--from-start", "25", "--only", "ViT"], "a multiple of 10"),
        (["--unsloth-path", "nowhere"], "is no folder"),
        (["--peers", "before"], "benchmarks.baseline"),
    ],
)
def test_bad_options_are_named(arguments, words, capsys):
    with pytest.raises(SystemExit):
        command.main(["--tiny", *arguments])
    assert words in capsys.readouterr().err


def test_a_peer_runs_on_the_jobs_that_it_names_and_supports():
    options = command.parse(["--tiny", "--only", "QLoRA|ViT", "--peers", "stock=ViT", "Unsloth"])
    tasks = [(job.label, peer) for job, peer in options.tasks]
    assert tasks == [(QLORA.label, "Unsloth"), (VIT.label, "stock")]


@pytest.mark.parametrize("job", [LORA, UNPADDED, SINGLE, DPO, BERT], ids=label)
def test_the_warm_up_has_other_batches_and_the_timed_lengths_if_they_are_few(job):
    warm_up, measured, profiled = batches.plan(job)
    assert len(measured) == (40 if job is BERT else 16)
    assert len(warm_up) % job.accumulation == 0
    assert not [batch for batch in measured if batch in warm_up]
    met, lengths = ({-(-max(b) // job.multiple) for b in part} for part in (warm_up, measured))
    assert lengths <= met if job.multiple > 1 else len(lengths - met) == len(measured)
    tokens = [statistics.mean(map(sum, part)) for part in (profiled, measured)]
    assert tokens[0] == pytest.approx(tokens[1], rel=0.04)


@pytest.mark.parametrize("job", [LORA, UNPADDED, QLORA, FULL, SINGLE, DPO, BERT, SMOL], ids=label)
def test_the_warm_up_meets_the_largest_bucket_and_then_all_that_are_timed(job):
    warm_up, measured, _ = ([bucket(sum(b)) for b in part] for part in batches.plan(job))
    assert warm_up[4] == max(warm_up[4:])
    assert set(measured) <= set(warm_up[4:])
    for spare in (140, 300, 600):
        warm_up, measured, _ = (
            {
                bucket(sum(b), spare, len(b) * job.multiple * -(-max(b) // job.multiple))
                for b in part
            }
            for part in batches.plan(job)
        )
        assert measured <= warm_up


def test_a_job_from_its_start_has_its_steps_in_random_order_and_no_warm_up():
    (job, _), *_ = command.parse(["--tiny", "--only", "1.7B", "--from-start"]).tasks
    warm_up, measured, profiled = batches.plan(job)
    assert (warm_up, len(measured), profiled) == ([], 300 * job.accumulation, [])
    assert abs(statistics.correlation(range(len(measured)), [*map(sum, measured)])) < 0.1


@pytest.mark.parametrize(
    ("free", "wave"), [(200, "aaabbc"), (110, "aaac"), (70, "bbc"), (20, "c"), (5, "a")]
)
def test_whole_jobs_run_side_by_side_as_far_as_they_fit(free, wave):
    sizes = {"a": 30, "b": 25, "c": 12}
    jobs = [LORA._replace(label=name, gib=sizes[name]) for name in "aaabbc"]
    workers = [SimpleNamespace(job=job, gib=job.gib, failed=False) for job in jobs]
    assert "".join(one.job.label for one in schedule.next_wave(workers, free)) == wave
    assert len(schedule.next_wave(workers[:3], 70)) == 2


@pytest.mark.parametrize("job", [LORA, FULL, SINGLE], ids=label)
def test_the_folder_for_unsloth_gives_the_weights_that_the_others_train(job, tmp_path):
    pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    from benchmarks.job import data, unsloth

    unsloth.write_zeros(job.tiny(), tmp_path)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    data.draw_weights(loaded.to(data.DEVICE))
    built = data.model(job.tiny()._replace(method="full"))
    torch.testing.assert_close(loaded.float().state_dict(), built.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("job", "changes", "faults"),
    [
        (LORA, {"losses": [10.005, 9.05], "gradient_norms": [2.05, 1.05]}, []),
        (LORA, {"losses": [10.02, 9.0]}, ["first loss"]),
        (LORA, {"losses": [10.0, 9.2]}, ["any loss"]),
        (LORA, {"losses": [10.0, math.nan]}, ["any loss"]),
        (LORA, {"gradient_norms": [1.88, 1.0]}, ["first gradient norm"]),
        (LORA, {"gradient_norms": [2.0, 1.5]}, ["mean gradient norm"]),
        (BERT, {"losses": [10.3, 8.8]}, []),
        (BERT, {"losses": [10.3, 9.3]}, ["mean loss"]),
    ],
)
def test_losses_that_part_from_those_of_stock_fail_the_check(job, changes, faults):
    stock, ours = timed(job.label, "stock"), timed(job.label, "normswap", **changes)
    assert [fault.partition(" is ")[0] for fault in agreement.faults(ours, stock)] == faults
    assert command.summarize([stock, ours]) == (not faults)


def test_the_spread_is_that_of_the_ratio_and_not_of_the_batches():
    turns = {"stock": [200, 600], "padded": [100, 300], "normswap": [110, 290]}
    peers = {peer: {"turn_milliseconds": times} for peer, times in turns.items()}
    assert tables.speed(peers, "padded") == (2, 0)
    assert tables.speed(peers, "normswap") == pytest.approx((2, 0.1))


def test_the_peak_counts_what_is_free_in_a_pool_of_graphs(monkeypatch):
    keys = "segment_pool_id", "total_size", "allocated_size"
    segments = [dict(zip(keys, s, strict=True)) for s in [((0, 0), 900, 500), ((0, 3), 80, 10)]]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    assert (timing.pool_bytes(), timing.with_pools(510)) == (80, 580)


@pytest.mark.parametrize("alone", [False, True])
def test_a_replay_that_other_processes_may_have_misled_has_a_caveat(alone):
    reasons = [f"replay: {ReplayReason.NO_GAIN}"]
    ours = timed(LORA.label, "normswap", reasons=reasons, warmed_up_alone=alone)
    assert len(tables.remarks(ours, timed(LORA.label, "stock"))) == (not alone)


def test_a_job_from_its_start_is_published_with_its_pool():
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    for peer, time, pools in [("stock", 400, [0] * 30), ("normswap", 100, [*range(1, 31)])]:
        turns = [1.2 * time] * 15 + [0.8 * time] * 15
        row = timed(LORA.label, peer, seconds=0.6 * time, turn_milliseconds=turns)
        row |= {"warm_up_batches": 0, "turn_pool_gib": pools, "pool_gib": pools[-1]}
        store.update("job_from_start", row, ("job", "peer"))
    cells = "| 240.0 s for 300 steps | 60.0 s for 300 steps (4.00), at 80% of its second half's speed, pool 10.00 / 30.00 GiB |"
    assert cells in publish.from_start()["from_start"]


def test_stored_rows_are_published_with_all_that_went_wrong(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    assert publish.jobs() == {}
    job = LORA.label
    rows = [
        timed(job, "stock"),
        failed(job, "Unsloth"),
        timed(job, "compiled", graphs_compiled_while_timed=2, losses=[10.0, 9.9]),
        timed(job, "normswap", 200, unpad_share=0.25),
    ]
    monkeypatch.setattr(schedule, "run", lambda tasks, settings: rows)
    monkeypatch.setattr(
        command, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
    )
    assert command.main(["--logs", str(tmp_path), "--turns", "2"]) == 1
    made = publish.jobs()
    assert "| job | stock | compiled | Unsloth | normswap | floor |" in made["jobs"]
    assert "| 400 / 300 | 400 / 300† | did not run | 200 / 300 | 100 |" in made["jobs"]
    assert "Unsloth: stopped by `out of memory`" in made["jobs"]
    assert "compiled: any loss is off by 10.00%" in made["jobs"]
    assert "includes compiling 2 graphs" in made["jobs"]
    assert "normswap: 25% of the blocks were unpadded" in made["jobs"]
    assert "| did not run | 10,000 (2.00 ± 0.00) |" in made["job_speed"]
    assert "| 5.00 / 6.50 | did not run | 5.00 / 6.50 |" in made["job_memory"]
    assert "| 3 + 7 |" in made["job_warm_up"]
    assert "more than one run" not in made["jobs"]
    store.update("job", timed(job, "normswap", run="later"), ("job", "peer"))
    assert "more than one run" in publish.jobs()["jobs"]
    store.update("job", timed(job, "normswap", plan=[2, 4]), ("job", "peer"))
    assert "| did not run |  | 100 |" in publish.jobs()["jobs"]
