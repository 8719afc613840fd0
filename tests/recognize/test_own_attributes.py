"""`self.layer_norm` is a child and no operator, whichever instructions this Python reads it with."""

import ast

import pytest

from normswap.recognize.lookalike import _own_attributes

MANY_NAMES = "; ".join(f"x.name{number}" for number in range(300))
BODIES = [
    "return self.layer_norm(x)",
    "return x + self.layer_norm(x)",
    "y = x; return self.layer_norm(y)",
    "y = self; return y.layer_norm(x)",
    "return f(x, self.layer_norm)",
    "return f(self, x.layer_norm(1))",
    "return f(self, layer_norm(x))",
    "return f('self'.layer_norm, ())",
    "return f((), layer_norm)",
    "return x + F.layer_norm(x, self.shape)",
    "return self.layer_norm(F.layer_norm(x))",
    "return x + self.inner.layer_norm(x)",
    "g = lambda: self; return x + self.layer_norm(x)",
    "x, self = self, x; return layer_norm(x)",
    "self.layer_norm = x",
    pytest.param(f"{MANY_NAMES}; return x + self.layer_norm(x)", id="after 300 names"),
]


@pytest.mark.parametrize("body", BODIES)
def test_the_bytecode_says_what_the_syntax_tree_does(body):
    source = f"def forward(self, x): {body}"
    own, others = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            (own if ast.unparse(node.value) == "self" else others).add(node.attr)
        elif isinstance(node, ast.Name):
            others.add(node.id)
    exec(source, namespace := {})
    assert _own_attributes(namespace["forward"].__code__) == own - others
