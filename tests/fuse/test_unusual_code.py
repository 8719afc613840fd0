"""Python that is legal but rare, around a site: it computes what it did."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normswap
from tests.support import DEVICE, randn

D = 16


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(D)
        self.a, self.b, self.c = nn.Linear(D, D), nn.Linear(D, D), nn.Linear(D, D)
        self.act, self.relu, self.flag = nn.SiLU(), nn.ReLU(inplace=True), False
        self.gate, self.pos = nn.Parameter(torch.randn(D)), nn.Parameter(torch.randn(3, D))
        nn.init.normal_(self.norm.weight)
        self.setup()

    def setup(self):
        pass


def train(model, x):
    y = model(x)
    y.float().square().sum().backward()
    return y


def results(cls, drive, options):
    torch.manual_seed(0)
    model, x = cls().to(DEVICE), randn(2, 3, D).requires_grad_()
    if options:
        normswap.patch(model, **options)
    return drive(model, x), x.grad, [p.grad for p in model.parameters()]


@pytest.fixture(params=["triton"])
def same(request):
    def check(cls, drive=train, tolerance=1e-3, **options):
        ours = results(cls, drive, {"kernel": request.param, **options})
        torch.testing.assert_close(ours, results(cls, drive, {}), rtol=tolerance, atol=tolerance)

    return check


on_cpu_too = pytest.mark.parametrize("same", ["triton", "auto"], indirect=True)


class Plain(Base):
    def forward(self, x):
        return self.norm(x + self.a(x))


# Steps that run late.


class Widened(Base):
    def setup(self):
        self.branch = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(D, D)).bfloat16()

    def forward(self, x):
        x = self.a(x).bfloat16()
        return self.norm(x.float() + self.gate * self.branch(x))


@on_cpu_too
def test_float_is_read_before_the_branch_writes(same):
    same(Widened, lambda model, x: model(x), tolerance=1e-5)


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Base()

    def forward(self, x):
        return self.net.relu(x)


class ReluInChild(Base):
    def setup(self):
        self.stem = Stem()

    def forward(self, x):
        a = self.a(x)
        h = x + a
        z = self.stem(a)
        return self.norm(h) + z


class ReluInList(Base):
    def setup(self):
        self.stages = nn.ModuleList([Base()])

    def forward(self, x):
        a = self.a(x)
        h = x + a
        z = self.stages[0].relu(a)
        return self.norm(h) + z


class ReluOfLocal(ReluInList):
    def forward(self, x):
        stage = self.stages[0]
        a = self.a(x)
        h = x + a
        z = stage.relu(a)
        return self.norm(h) + z


@pytest.mark.parametrize("cls", [ReluInChild, ReluInList, ReluOfLocal])
def test_module_named_like_a_tensor_method(same, cls):
    same(cls)


class AliasOnOneArm(Base):
    def forward(self, x):
        a = self.a(x)
        h = x + a
        if self.flag:  # noqa: SIM108
            source = h
        else:
            source = x
        y = self.norm(source)
        z = self.relu(a)
        return h + y + z


def test_sum_that_only_one_arm_hands_to_the_norm(same):
    same(AliasOnOneArm)


def identity(a):
    return a


class HelperMethod(Base):
    def post(self, a):
        return a

    def forward(self, x):
        a = self.a(x)
        h = x + a
        z = self.post(identity(a))
        return self.norm(h) + z


@pytest.mark.parametrize("where", ["instance", "class", "global"])
def test_harmless_helper_is_replaced(same, where):
    def drive(model, x):
        with {
            "instance": mock.patch.object(model, "post", torch.relu_),
            "class": mock.patch.object(HelperMethod, "post", lambda self, a: a.relu_()),
            "global": mock.patch.dict(globals(), identity=torch.relu_),
        }[where]:
            return train(model, x)

    same(HelperMethod, drive)


class LocalFunction(Base):
    def forward(self, x):
        def identity(a):
            return a.relu_()

        a = self.a(x)
        h = x + a
        z = identity(a)
        return self.norm(h) + z


def test_local_function_hides_a_global(same):
    same(LocalFunction)


class TupleTarget(Base):
    def forward(self, x):
        a = self.a(x)
        h, a[0] = x + a, 0
        return self.norm(h) + a


def test_other_target_of_the_assignment_writes(same):
    same(TupleTarget)


class StaticHelper(Base):
    @staticmethod
    def rows(table, index):
        return table.index_select(0, index)

    def forward(self, x):
        y = self.norm(x)
        scale = self.rows(self.pos, x.shape[1] - 1 - self.pos[:, 0].argsort())
        return y * (1 + scale)


def test_a_step_waits_across_a_static_helper_that_picks_rows(same):
    same(StaticHelper)
    model = normswap.patch(StaticHelper().to(DEVICE), kernel="triton")
    model(randn(2, 3, D))
    assert "modulations: 1 taken" in normswap.report(model).summary


# Checkpoints.


class Gate(Base):
    def forward(self, x):
        a, b = self.a(x), self.b(x)
        return self.act(a) * b


def test_checkpoint_with_one_hooked_and_one_plain_call(same):
    def drive(model, x):
        def step(x):
            with torch.no_grad(), model.act.register_forward_hook(lambda *_: None):
                target = model(x * 2)
            return (model(x) - target).square()

        return train(lambda x: checkpoint(step, x, use_reentrant=False), x)

    same(Gate, drive)


def test_checkpoint_with_a_mode_around_one_call(same):
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    def drive(model, x):
        def step(x):
            with Mode():
                x = model(x)
            return model(x).square()

        return train(lambda x: checkpoint(step, x, use_reentrant=False), x)

    same(Block, drive)


# Control flow.


class ForElse(Base):
    def forward(self, x):
        for _ in range(2):
            h = x + self.a(x)
            x = self.norm(h)
        else:
            x = x + h
        return x


@on_cpu_too
def test_else_of_a_loop_reads_the_sum(same):
    same(ForElse)


class InMatch(Base):
    def forward(self, x):
        match self.flag:
            case False:
                h = x + self.a(x)
                y = self.norm(h)
        h.register_hook(lambda gradient: gradient * 0)
        return h + y


def test_sum_escapes_after_a_match(same):
    same(InMatch)


class TypeAs(Base):
    def forward(self, x):
        h = x + self.pos
        y = (self.norm(h.float()) * (1 + self.gate) + self.gate).type_as(h)
        return h + self.a(y)


def test_type_as_of_a_sum_that_did_not_wait(same):
    same(TypeAs)


# One node for the sum and its norm.


class TwoResults(Base):
    def forward(self, x):
        h = x + self.pos.repeat(2, 1, 1)
        y = self.norm(h)
        return h * 2, y


def test_hook_of_an_unused_norm_is_not_called(same):
    def drive(model, x):
        model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return train(lambda x: model(x)[0], x)

    same(TwoResults, drive)


def test_unused_norm_is_updated_before_the_backward(same):
    def drive(model, x):
        y, _ = model(x)
        with torch.no_grad():
            model.norm.weight.mul_(0.9)
        y.sum().backward()

    same(TwoResults, drive)


# Copies.


class Hooked(Plain):
    def setup(self):
        self.norm.register_forward_hook(self.record)

    def record(self, *_):
        pass


@on_cpu_too
def test_copy_of_a_child_that_its_parent_hooks(same):
    same(Hooked, lambda model, x: copy.deepcopy(model.norm)(x))


class Child(Base):
    def forward(self, x):
        return self.norm(x + self.root.a(x))


class Parent(Base):
    def setup(self):
        self.child = Child()
        object.__setattr__(self.child, "root", self)

    def forward(self, x):
        return self.child(x)


@on_cpu_too
def test_copy_of_a_model_whose_child_points_back(same):
    same(Parent, lambda model, x: copy.deepcopy(model)(x))


# A norm's output under autocast, and recompute.


class NormLinear(Base):
    def forward(self, x):
        return self.a(self.norm(x))


@pytest.mark.parametrize("where", ["instance's class", "nn.Linear"])
def test_linear_forward_is_replaced_after_patch(same, where):
    def forward(self, x):
        return F.linear((x * 1000).frac(), self.weight)

    def drive(model, x):
        if where != "nn.Linear":
            model.a.__class__ = type("Quantized", (nn.Linear,), {})
        with mock.patch.object(type(model.a), "forward", forward), torch.autocast(DEVICE):
            return model(x)

    same(NormLinear, drive, tolerance=0.05)


class FreesOutput(Base):
    def forward(self, x):
        y = self.norm(x)
        z, kept = self.a(y), y.detach().clone()
        y.untyped_storage().resize_(0)
        y.untyped_storage().resize_(kept.nbytes)
        y.data.copy_(kept)
        return z + y


def test_storage_of_an_output_is_freed_and_refilled(same):
    same(FreesOutput, lambda model, x: torch.autocast(DEVICE)(model)(x), tolerance=0.05)


class Probe(Base):
    def forward(self, x):
        h = self.a(x)
        y = self.norm(h)
        probe = self.b(y.detach())
        h += self.c(x)
        return h + probe


def test_recompute_with_a_detached_output(same):
    same(Probe, recompute=True)


# Changes to the class.


class WithDefault(Base):
    def forward(self, x, k=1):
        return self.norm(x + self.a(x)) * k


@on_cpu_too
def test_defaults_are_changed(same):
    def drive(model, x):
        WithDefault.forward.__defaults__ = (2,)
        try:
            return model(x)
        finally:
            WithDefault.forward.__defaults__ = (1,)

    same(WithDefault, drive)


@on_cpu_too
def test_class_attribute_hides_a_child_later(same):
    def drive(model, x):
        with mock.patch.object(Plain, "a", staticmethod(torch.tanh), create=True):
            return model(x)

    same(Plain, drive)


class Redirects(Plain):
    def __getattribute__(self, name):
        return self.b if name == "a" else super().__getattribute__(name)


@on_cpu_too
def test_own_getattribute(same):
    same(Redirects)


class AsksType(Base):
    def forward(self, x):
        return self.norm(x) * (2 if type(self.norm) is nn.LayerNorm else 1)


@on_cpu_too
def test_type_is(same):
    same(AsksType)


# The report.


class Block(Base):
    def forward(self, x):
        h = x + self.a(x)
        return h + self.act(self.b(self.norm(h))) * self.c(x)


class CallsSuper(Block):
    def forward(self, x):
        return super().forward(x) * 2


class GateInVariable(Base):
    def forward(self, x):
        gate = self.act(self.a(x))
        return self.norm(x + gate * self.b(x))


@pytest.mark.parametrize("cls", [CallsSuper, GateInVariable])
def test_gated_activation_has_a_row(cls):
    model = normswap.patch(cls().to(DEVICE), kernel="triton")
    model(randn(2, 3, D))
    assert "gated activation" in str(normswap.report(model))


def test_global_with_the_name_of_a_child():
    with mock.patch.dict(globals(), act="gelu"):
        assert "TypeError" not in str(normswap.report(normswap.patch(Gate(), kernel="triton")))
