"""Calls a model on each example of a batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from kauldron_lite._errors import UserError
from kauldron_lite.external._style import Call, Result, is_array


def batched(call: Call) -> tuple[list[Any], Callable[[Sequence[Any]], Call]]:
    """The inputs that have a batch axis, and the call with others in their place."""
    leaves, structure = jax.tree.flatten((call.args, dict(call.kwargs)))
    places = [i for i, x in enumerate(leaves) if is_array(x) and x.ndim]

    def with_arrays(arrays: Sequence[Any]) -> Call:
        new = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | new).values())
        return dataclasses.replace(call, args=args, kwargs=kwargs)

    return [leaves[i] for i in places], with_arrays


def first_example(call: Call) -> Call:
    """The call with the first example in place of the batch."""
    arrays, with_arrays = batched(call)
    return with_arrays([x[0] for x in arrays])


def on_each_example(run: Callable[[Call], Result], call: Call) -> Result:
    """`run` under `vmap`. Each example has random keys of its own, and all have one state."""
    arrays, with_arrays = batched(call)
    has_returned = False
    axes: Any = 0, None, 0

    def on_example(arrays: Sequence[Any]) -> Result:
        nonlocal has_returned
        index = jax.lax.axis_index("batch")
        rngs = {name: jax.random.fold_in(key, index) for name, key in call.rngs.items()}
        result = run(dataclasses.replace(with_arrays(arrays), rngs=rngs))
        has_returned = True
        return result

    try:
        return jax.vmap(on_example, out_axes=Result(*axes), axis_name="batch")(arrays)
    except ValueError as error:
        if not has_returned:
            raise
        raise UserError(
            "With per_example, the model's state comes out different for each example. Average "
            "it over the axis 'batch', as BatchNorm(axis_name='batch') does."
        ) from error
