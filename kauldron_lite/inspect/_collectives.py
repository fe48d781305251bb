"""Reads the communication between devices from the text of a compiled program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-(?:permute|broadcast)"
# An asynchronous one has a `-start`, whose type may also list its operands, and a `-done`.
_OPERATION = re.compile(rf"\s*(?:ROOT )?\S+ = (?P<type>.*?) (?P<kind>{_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]*)\]")
# A TPU writes a reduce-scatter as a fusion of this name, around an all-reduce and a slice.
_TPU_SCATTER = re.compile(r"%?all-reduce-scatter")


class Collective(NamedTuple):
    """One operation, and the bytes of its result on each device."""

    kind: str
    size: int


def find_collectives(hlo: str) -> Iterator[Collective]:
    """Each that the program holds. One in a loop appears once.

    >>> [*find_collectives("  %sum = (f32[8,4]{1,0}, bf16[]) all-reduce(%a, %b), to_apply=%add")]
    [Collective(kind='all-reduce', size=130)]
    """
    is_scatter = False
    for line in hlo.splitlines():
        if line.endswith("{"):  # A computation begins.
            is_scatter = bool(_TPU_SCATTER.match(line))
        elif is_scatter and line.lstrip().startswith("ROOT "):
            yield Collective("reduce-scatter", _size(re.split(r" [a-z-]+\(", line)[0]))
        elif not is_scatter and (match := _OPERATION.match(line)):
            yield Collective(match["kind"], _size(match["type"]))


def _size(types: str) -> int:
    return sum(
        math.prod(int(n) for n in array["shape"].split(",") if n) * int(array["bits"] or 8) // 8
        for array in _ARRAY.finditer(types)
    )
