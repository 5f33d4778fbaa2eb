"""Counts communication in a compiled program."""

import math
import re

_COLLECTIVE = re.compile(
    r"= [a-z]+(\d+)\[([\d,]*)\]\S* "
    r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
)


def count_received_bytes(hlo: str, device_count: int) -> int:
    """Returns the minimum bytes that one device receives, summed over the collectives in `hlo`."""
    remote_fraction = (device_count - 1) / device_count
    per_result_byte = {
        "collective-permute": 1,
        "reduce-scatter": device_count - 1,
        "all-reduce": 2 * remote_fraction,
    }
    return round(
        sum(
            int(bits)
            / 8
            * math.prod(map(int, re.findall(r"\d+", shape)))
            * per_result_byte.get(kind, remote_fraction)
            for bits, shape, kind in _COLLECTIVE.findall(hlo)
        )
    )
