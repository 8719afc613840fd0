"""A snapshot sees every kind of write, also once Python has optimised the code that makes it."""

import collections
import operator
import sys

import pytest
from torch import nn

from normswap import epoch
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
        assert snapshot.holds() and snapshot.holds()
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
