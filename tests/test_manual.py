"""The README and the manual: their figures, their links and the names that they must show."""

import json
import re

import pytest

import normswap
from benchmarks import store
from benchmarks.job.jobs import JOBS, PUBLISHED
from normswap import cli
from tests.job_rows import failed, timed
from tests.support import ROOT, python

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("benchmarks/results/*.md"))]
MOST_WORDS = 11_000
FIRST, SECOND = (job.label for job in JOBS[:2])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_each_public_name_and_option_is_documented():
    api, command_line = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "command-line.md")
    )
    assert [name for name in normswap.__all__ if not re.search(rf"\b{name}\b", api)] == []
    commands = cli._parser()._subparsers._group_actions[0].choices.values()
    options = set(re.findall(r"--[a-z-]+", " ".join(each.format_help() for each in commands)))
    assert options - set(re.findall(r"--[a-z-]+", command_line)) == {"--help"}


def test_the_changelog_begins_with_this_version():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)
    assert normswap.__version__ == next(name for name in releases if name != "Unreleased")


def test_the_published_figures_are_those_of_the_results():
    pytest.importorskip("matplotlib")
    assert python("-m", "benchmarks.publish", "--check").stderr.count("stale") == 0


@pytest.fixture
def publish_jobs(tmp_path, monkeypatch):
    """Returns the passages without their line breaks, and the chart."""
    pytest.importorskip("matplotlib")
    from benchmarks import chart, publish

    monkeypatch.setattr(store, "RESULTS", tmp_path)

    def of(*rows):
        environment = {"card": "NVIDIA A10", "torch": "2", "triton": "3"}
        (tmp_path / "job.json").write_text(json.dumps({"environment": environment, "rows": rows}))
        chart.draw(rows, "NVIDIA A10", tmp_path / "chart.svg")
        passages = {name: " ".join(text.split()) for name, text in publish.jobs().items()}
        return passages, (tmp_path / "chart.svg").read_text("utf-8")

    return of


def test_the_headline_and_the_chart_follow_the_results(publish_jobs):
    passages, chart = publish_jobs(
        *[timed(job, "stock", 600) for job in (FIRST, SECOND)],
        timed(FIRST, "normswap", 200, unpad_share=1.0, replay_share=0.5, pool_gib=0.75),
        timed(SECOND, "normswap", 500),
        timed(FIRST, "padded", 450),
        timed(FIRST, "unpadded", 400),
        timed(FIRST, "Unsloth", 300, padding_free=True, versions={"trl": "1"}),
    )
    assert "normswap is 1.2 to 3.0 times as fast" in passages["headline"]
    assert f"| {FIRST} | 3,330 | 6,670† (Unsloth) | 10,000 |" in passages["headline"]
    assert f"| {SECOND} | 3,330 | | 4,000 |" in passages["headline"]
    cells = "| 1.00 (5.0) | 2.00† (5.0) | 1.33 (5.0) | 1.50 (5.0) | 3.00 (5.0) |"
    assert f"| {FIRST} {cells}" in passages["job_summary"]
    assert "100% of the blocks were unpadded and 50% replayed" in passages["jobs"]
    assert "| 5.00 / 6.50 (0.75) |" in passages["job_memory"]
    assert "† Unsloth: it joins a batch's sequences without padding" in passages["jobs"]
    assert "Libraries: trl 2; Unsloth with trl 1." in passages["jobs"]
    assert {"1.20", "1.50", "2.00†", "3.00"} <= set(re.findall(r">([^<]+)</text>", chart))


def test_a_peer_without_a_result_shows_as_such_with_its_cause(publish_jobs):
    passages, chart = publish_jobs(
        *[failed(job, "Unsloth") for job in (FIRST, SECOND)],
        timed(FIRST, "stock", 600),
        failed(SECOND, "stock"),
        timed(FIRST, "normswap", 400),
    )
    for name in ("headline", "job_summary", "jobs"):
        assert f"| {SECOND} | did not run | did not run | |" in passages[name]
    assert "explain each † and failure" in passages["headline"]
    assert "Unsloth: stopped by `out of memory` (every job)." in passages["jobs"]
    assert f"stock: stopped by `out of memory` ({SECOND})." in passages["jobs"]
    assert passages["unsloth_memory"] == "Unsloth's memory was not measured."
    assert chart.count("did not run") == 3


def test_the_best_peer_is_the_fastest_that_ran_and_no_variant_of_ours(publish_jobs):
    passages, _ = publish_jobs(
        timed(FIRST, "Liger", 500),
        timed(FIRST, "compiled", 400),
        failed(FIRST, "Unsloth"),
        timed(FIRST, "padded", 100),
        failed(FIRST, "normswap"),
    )
    assert f"| {FIRST} | | 5,000† (compiled) | did not run |" in passages["headline"]
    assert "times as fast" not in passages["headline"]


@pytest.mark.parametrize(
    ("peaks", "words"),
    [
        ((17, 25), "needs less memory** in 1 of the 2 jobs that both ran"),
        ((17, 19), "is 0.4 to 0.8 times normswap's"),
        ((20, 25), "needs no less memory"),
    ],
)
def test_what_is_said_of_unsloths_memory_follows_the_results(publish_jobs, peaks, words):
    jobs = dict(zip((FIRST, SECOND), peaks, strict=True))
    passages, _ = publish_jobs(
        *[timed(job, "Unsloth", peak_gib=peak) for job, peak in jobs.items()],
        *[timed(job, "normswap") for job in jobs],
    )
    assert words in passages["unsloth_memory"]


def test_backbones_are_compared_where_both_variants_ran(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from benchmarks import publish
    from benchmarks.models import ROWS

    monkeypatch.setattr(store, "RESULTS", tmp_path)
    times = [{"stock": 90, "compiled": 24, "ours": 30}, {"stock": 40, "ours": 50}, {"stock": 10}]
    rows = [
        {"row": row.label, "milliseconds": ms, "gpu_milliseconds": ms, "held_gib": {}}
        for row, ms in zip(ROWS, times, strict=False)
    ]
    environment = {"card": "NVIDIA A10", "torch": "2", "triton": "3"}
    (tmp_path / "step.json").write_text(json.dumps({"environment": environment, "rows": rows}))
    summary = publish.backbones()["backbone_summary"]
    assert f"| stock | 2 | 1.90 | 3.00 | 0.80 ({ROWS[1].label}) |" in summary
    assert f"| compiled | 1 | 0.80 | 0.80 | 0.80 ({ROWS[0].label}) |" in summary
    assert "Liger" not in summary


@pytest.mark.parametrize("row", [timed, failed])
def test_the_manual_stays_short_with_every_peer_on_every_job(publish_jobs, row):
    passages, _ = publish_jobs(*[row(job.label, peer) for job in JOBS for peer in PUBLISHED])

    def refill(match):
        return f"<!-- {match[1]} --> {passages.get(match[1], match[2])} <!-- end -->"

    manual = " ".join(page.read_text("utf-8") for page in MANUAL)
    filled = re.sub(r"<!-- (\w+) -->(.*?)<!-- end -->", refill, manual, flags=re.S)
    assert len(filled.split()) <= MOST_WORDS


def test_a_passage_without_results_loses_its_old_figures():
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    page = "- a\n  <!-- one -->\n  1\n  <!-- end -->\n<!-- two -->\n2\n<!-- end -->\n"
    expected = page.replace("1", "3\n  4").replace("2", "Not measured.")
    assert publish.fill(page, {"one": "3\n4"}) == expected
