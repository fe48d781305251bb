# ruff: noqa: F821, UP045 (axis names read as forward references)
import dataclasses
from collections.abc import Callable
from typing import Literal, Optional

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kauldron_lite import ktyping, random, typing
from kauldron_lite.typing import (
    Array,
    Bool,
    Dim,
    DType,
    Float,
    Int,
    PRNGKey,
    PyTree,
    Scalar,
    Schedule,
    Shape,
    TypeCheckError,
    UInt8,
    check_type,
    dim,
    typechecked,
)

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Float["*b c"], X, X.astype(int)),
        (Float["2 #c"], jnp.ones((2, 1), jnp.bfloat16), X.T),
        (Float["n n"], X[:, :2], X),
        (Float[""], np.float32(1), X),
        (Float, X, [1.0]),
        (Int["_"], np.uint8([1]), np.array([True])),
        (Scalar, 3, "3"),
        (Array["..."], X > 0, None),
        (Bool["b c"] | UInt8["b c"], X.astype(np.uint8), X),
        (Optional[Float["b"]], None, X),
        (None | Float["b"] | float, 1, "1"),
        (tuple[Float["b c"], int], (X, 1), (X, X)),
        (list[Float["b c"]], [X, X], [X, X.T]),
        (dict[str, Float["b c"]], {"a": X}, {"a": 1}),
        (PyTree[Float["b c"]], {"a": [X, None]}, {"a": [X, X[0]]}),
        (Shape, (1, 2), 1),
        (Schedule, abs, 1.0),
        ((Float | Int)["b c"], X.astype(int), X > 0),
        (Float["b 3|4"], X, X.T),
        (Float["n? c"], X[0], X[None]),
        (Float["+b c"], X, X[0]),
        (Float["*a 2 *b"], X[None], X[:1]),
        (Float["n+1 n"], X.T, X),
        (tuple[Float["*#b"], Float["*b"]], (X[:1], X), (X, X[:1])),
        (tuple[Float["a"] | Float["b"], Float["a"]], (X[0], X[:, 0]), (X, X[0])),
        (tuple[Float["a"] | Float["a 1"], Float["a"]], (X[0], X[0]), (X[0], X[:, 0])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_annotations(hint, good, bad):
    @typechecked
    def identity(x: hint):
        return x

    assert identity(good) is good
    with pytest.raises(TypeCheckError, match="identity: x is"):
        identity(bad)


def test_every_kind_of_random_key():
    for key in (jax.random.key(0), jax.random.PRNGKey(0), random.PRNGKey(0)):
        assert check_type(key, PRNGKey) is key
    with pytest.raises(TypeCheckError):
        check_type(X, PRNGKey)


def test_axes_bind_across_arguments_body_and_result_but_not_across_calls():
    @typechecked
    def inner(x: Float["c"]) -> Float["c"]:
        return x

    @typechecked
    def outer(x: Float["*b c"], *others: Float["*b c"], size: int = 6) -> Float["*b c*2"]:
        inner(jnp.ones(7))
        assert (Shape("*b c*2 1"), Dim("c"), dim["*b"]) == ((2, 6, 1), 3, (2,))
        check_type(x[0], Float["c"])
        return jnp.ones((2, size))

    assert jax.jit(outer)(X, X).shape == (2, 6)
    with pytest.raises(TypeCheckError, match=r"others is .*float32\[3, 2\]"):
        outer(X, X.T)
    with pytest.raises(TypeCheckError, match=r"result is float32\[2, 5\], not Float\['\*b c\*2'\]"):
        outer(X, size=5)
    with pytest.raises(TypeCheckError, match="'c' is unknown: use @typechecked"):
        Dim("c")


def test_an_axis_from_an_argument_and_a_property():
    @dataclasses.dataclass
    class Table:
        width: int

        @typechecked
        @property
        def rows(self) -> Float["b {self.width}"]:
            return X

        @typechecked
        @staticmethod
        def first(x: Float["{n} c"], n: int = 2):
            return x[0]

    assert Table(3).rows is X and Table.first(X).shape == (3,)
    for wrong in (lambda: Table(4).rows, lambda: Table.first(X, n=3)):
        with pytest.raises(TypeCheckError):
            wrong()


def test_postponed_annotations_on_a_flax_module():
    class Model(nn.Module):
        @typechecked
        @nn.compact
        def __call__(self, x: "Float['b c']") -> "Float['b 1']":
            return nn.Dense(1)(x)

    assert jax.eval_shape(Model().init, jax.random.key(0), X)["params"]
    with pytest.raises(TypeCheckError):
        Model().apply({}, X[0])


def test_a_dataclass_is_checked_when_it_is_built():
    @typechecked
    @dataclasses.dataclass
    class Output:
        x: Float["b c"]

    assert Output(X).x is X
    with pytest.raises(TypeCheckError):
        Output(X[0])


def test_hints_that_cannot_be_checked_let_the_call_through(caplog):
    @typechecked
    def function(a: "Unknown", b: Literal["x"], c: DType, d: Callable[[int], int], e: PyTree):
        return a

    assert function(1, "x", jnp.float32, abs, {}) == 1
    assert "'a' is not checked" in caplog.text


def test_ktyping_has_the_same_names():
    assert all(getattr(ktyping, name) is getattr(typing, name) for name in typing.__all__)
    assert isinstance(X, ktyping.Float["b c"]) and not isinstance(X, ktyping.Int)


def test_an_axis_and_a_group_may_share_a_name():
    @typechecked
    def both(x: Float["b c"], y: Float["*b"]):
        return Shape("b *b")

    assert both(X, X[0]) == (X.shape[0], X.shape[1])
