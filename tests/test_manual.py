"""The README and the manual: their figures, their links and the names that they must show."""

import json
import re

import pytest

import normswap
from benchmarks import store
from benchmarks.job.jobs import JOBS
from normswap import cli
from tests.job_rows import failed, timed
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST, SECOND = (job.label for job in JOBS[:2])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
    assert f"| {FIRST} | 600 | 300† | 200 |" in passages["headline"]
    assert "unpadded and 50% replayed, from a pool of 0.75 GiB" in passages["jobs"]
    assert "Unsloth: it joins a batch's sequences without padding" in passages["jobs"]
    assert "Libraries: trl 2; Unsloth with trl 1." in passages["jobs"]
    assert {"1.20", "1.50", "2.00†", "3.00"} <= set(re.findall(r">([^<]+)</text>", chart))


def test_a_peer_without_a_result_shows_as_such_with_its_cause(publish_jobs):
    passages, chart = publish_jobs(
        *[failed(job, "Unsloth") for job in (FIRST, SECOND)],
        timed(FIRST, "stock", 600),
        failed(SECOND, "stock"),
        timed(FIRST, "normswap", 400),
    )
    for text in (passages["headline"], passages["jobs"]):
        assert f"| {SECOND} | did not run | did not run | |" in text
        assert "Every job, Unsloth: stopped by `out of memory`." in text
        assert f"{SECOND}, stock: stopped by `out of memory`." in text
    assert chart.count("did not run") == 3


def test_a_passage_without_results_loses_its_old_figures():
    pytest.importorskip("matplotlib")
    from benchmarks import publish

    page = "- a\n  <!-- one -->\n  1\n  <!-- end -->\n<!-- two -->\n2\n<!-- end -->\n"
    expected = page.replace("1", "3\n  4").replace("2", "Not measured.")
    assert publish.fill(page, {"one": "3\n4"}) == expected
