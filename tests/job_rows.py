"""Rows as `benchmarks.job` stores them."""

SETUP = {"run": "first", "cpu": "Z80", "plan": [2, 2]}


def timed(job, peer, milliseconds=400, **changes):
    figures = {
        "versions": {"trl": "2"},
        "rehearsal_seconds": 3.0,
        "warm_up_seconds": 7.0,
        "losses": [10.0, 9.0],
        "gradient_norms": [2.0, 1.0],
        "milliseconds": milliseconds,
        "turn_milliseconds": [0.5 * milliseconds, 1.5 * milliseconds],
        "gpu_milliseconds": 300.0,
        "floor_milliseconds": 100.0,
        "tokens": 2000.0,
        "weights_gib": 15.0,
        "peak_gib": 20.0,
        "reserved_gib": 21.5,
        "graphs_compiled_while_timed": 0,
        "graphs_captured_while_timed": 0,
        "warm_up_batches": 8,
        "warmed_up_alone": False,
        "pool_gib": 0.0,
        "autocast": True,
        "padding_free": False,
    }
    return {"job": job, "peer": peer} | SETUP | figures | changes


def failed(job, peer):
    return {"job": job, "peer": peer, "failure": "out of memory"} | SETUP
