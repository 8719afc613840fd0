"""A follower hears of the same calls through `sys.monitoring` as through a profile hook."""

import multiprocessing
import os
import sys
import threading
import types

import pytest

from normswap.blocks import tracing


@pytest.fixture(params=["as it comes", "profile hook"], autouse=True)
def mechanism(request, monkeypatch):
    if request.param == "profile hook":
        monkeypatch.setattr(tracing, "_monitoring", None)


def leaf():
    return len("")


def other():
    pass


def counter():
    while True:
        yield


def heard(action, again=False):
    names = []

    def hook(frame, event, function):
        if frame.f_globals is globals() and (
            event == "call" or (event, function) == ("c_call", len)
        ):
            names.append(frame.f_code.co_name if event == "call" else function.__name__)
        return again

    with tracing.calls_to(hook):
        action()
    return names


def on_a_thread(action):
    (thread := threading.Thread(target=action)).start()
    thread.join()


def test_each_tracing_hears_anew_of_what_an_earlier_one_has_silenced():
    assert [heard(leaf) for _ in range(3)] == [["leaf", "len"]] * 3


def test_a_hook_that_asks_for_it_hears_of_each_call():
    assert heard(lambda: (leaf(), leaf()), again=True).count("len") == 2


def test_a_resumed_generator_is_heard():
    next(started := counter())
    assert "counter" in heard(started.__next__)


def test_another_thread_is_not_heard_and_silences_nothing():
    assert "len" not in heard(lambda: on_a_thread(leaf))
    assert "len" in heard(lambda: (on_a_thread(leaf), leaf()))


def test_two_threads_trace_at_once():
    inner = []
    outer = heard(lambda: (on_a_thread(lambda: inner.extend(heard(leaf))), other()))
    assert inner == ["leaf", "len"] and "other" in outer and "len" not in outer


def test_a_pause_hides_calls_and_silences_nothing():
    def paused():
        with tracing.paused():
            leaf()

    assert "len" not in heard(paused)
    assert "len" in heard(lambda: (paused(), leaf()))


def test_an_error_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        heard(lambda: 1 / 0)
    assert tracing.is_available() and sys.getprofile() is None
    assert sys.version_info < (3, 12) or sys.monitoring.get_tool(tracing._TOOL) is None


def test_a_worker_that_is_forked_while_another_thread_traces_runs_at_full_speed():
    def count_events():
        calls, ident = [], threading.get_ident
        tracing.threading = types.SimpleNamespace(get_ident=lambda: calls.append(1) or ident())
        for _ in range(1000):
            leaf()
        os._exit(len(calls) > 100)

    def fork():
        worker.start()
        worker.join()

    worker = multiprocessing.get_context("fork").Process(target=count_events)
    heard(lambda: on_a_thread(fork))
    assert worker.exitcode == 0
