"""A snapshot sees every kind of write, also once Python has optimised the code that makes it."""

import collections
import operator
import sys
import threading

import pytest
from torch import nn

from normswap import epoch
from normswap.blocks import dictionaries
from normswap.blocks.passes import StandIn
from normswap.blocks.snapshot import Snapshot

SCALE = 0


class Plain:
    shared = 0

    def __init__(self):
        self.own, self.other = 0, 0

    def read(self):
        return SCALE


def set_attribute(root, i):
    root.plain.own = i


def set_class_attribute(root, i):
    Plain.shared = i


def set_global(root, i):
    global SCALE
    SCALE = i


def set_item(root, i):
    root.table["a"] = i


def rename(root, i):
    attributes = vars(root.plain)
    attributes[f"name_{i}"] = attributes.popitem()[1]


def refill(root, i):
    root.table.clear()
    root.table.update({"a": i, "b": 0})


WRITES = {
    **{f.__name__: f for f in (set_attribute, set_class_attribute, set_global, set_item)},
    **{f.__name__: f for f in (rename, refill)},
    "setattr": lambda root, i: setattr(root.child, "p", i),
    "new attribute": lambda root, i: setattr(root.plain, f"new_{i}", 0),
    "delattr": lambda root, i: delattr(root.many, f"a{i}"),
    "pop": lambda root, i: vars(root.many).pop(f"a{i}"),
    "setdefault": lambda root, i: root.table.setdefault(i),
    "union": lambda root, i: operator.ior(root.table, {"a": i}),
    "bulk into empty": lambda root, i: root.empties[i].update({"a": 0}),
    "order": lambda root, i: root.ordered.move_to_end(next(iter(root.ordered))),
    "ordered item": lambda root, i: root.ordered.update(a=i),
    "list": lambda root, i: operator.setitem(root.values, 0, i),
    "into an empty OrderedDict": lambda root, i: root.unordered[i].update({"a": 0}),
    "hook": lambda root, i: root.child.register_forward_hook(print),
    "mode": lambda root, i: root.child.train(i % 2 == 0),
    "type of an equal number": lambda root, i: root.table.update(b=0.0 if i % 2 else 0),
}


def watched():
    root = nn.Module()
    root.child, root.plain, root.many = nn.Dropout(), Plain(), Plain()
    vars(root.many).update({f"a{i}": 0 for i in range(1, 41)})
    root.table, root.ordered = {"a": 0, "b": 0}, collections.OrderedDict(a=0, b=0)
    root.values, root.empties = [0], [{} for _ in range(41)]
    root.unordered = [collections.OrderedDict() for _ in range(41)]
    return root


def snapshot_of(root):
    snapshot = Snapshot()
    snapshot.add(root)
    snapshot.add_code(Plain.read.__code__, globals())
    snapshot.seal()
    return snapshot


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen_and_taken_back(write, has_versions, monkeypatch):
    if not has_versions:
        monkeypatch.setattr(epoch, "HAVE_VERSIONS", False)
    root = watched()
    for i in range(1, 41):
        snapshot = snapshot_of(root)
        assert all(snapshot.holds() for _ in range(3))
        WRITES[write](root, i)
        assert not snapshot.holds() and not snapshot.holds()
        snapshot.restore()
        assert snapshot.holds()
        WRITES[write](root, i)


def test_an_equal_list_in_the_place_of_another_is_still_watched():
    snapshot = snapshot_of(root := watched())
    root.values = [0]
    assert snapshot.holds()
    root.values[0] = 1
    assert not snapshot.holds()


@pytest.mark.skipif(sys.version_info[:2] == (3, 13), reason="its early releases miss a write")
def test_this_python_needs_no_look_at_the_entries():
    assert epoch.HAVE_VERSIONS


@pytest.mark.parametrize("write", WRITES)
def test_a_stand_in_hides_no_write(write):
    root = watched()
    root.child.function = print
    for i, moment in enumerate(["before", "inside", "after"], 1):
        snapshot = snapshot_of(root)
        assert all(snapshot.holds() for _ in range(3))
        moments = {moment: lambda i=i: WRITES[write](root, i)}
        moments.get("before", int)()
        stand_in = StandIn(root.child, "function", lambda _, m=moments: m.get("inside", int)())
        stand_in()
        moments.get("after", int)()
        stand_in.remove()
        assert not snapshot.holds()


def test_a_write_on_another_thread_is_seen_while_others_check():
    roots, missed = [watched() for _ in range(3)], []

    def work(root):
        snapshot = snapshot_of(root)
        for _ in range(2000):
            assert snapshot.holds()
            root.plain.own = 1
            missed.extend([root] * snapshot.holds())
            root.plain.own = 0
        roots.remove(root)

    threads = [threading.Thread(target=work, args=[root]) for root in roots]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not missed and not roots


@pytest.mark.skipif(sys.version_info < (3, 12), reason="every dictionary moves its counter")
def test_no_version_is_read_while_nothing_is_written(monkeypatch):
    if not epoch.HAVE_VERSIONS:
        pytest.skip("this Python misses a write")
    root = watched()
    root.child.function = print
    snapshot = snapshot_of(root)
    monkeypatch.setattr(dictionaries, "dict_version", lambda t: read.append(t) or version(t))
    read, version = [], epoch.dict_version
    assert all(snapshot.holds() for _ in range(3)) and read
    read.clear()
    StandIn(root.child, "function", print).remove()
    assert snapshot.holds() and not read
