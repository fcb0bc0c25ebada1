"""Values that the command and the magics both take."""

import argparse
import re
from collections.abc import Callable

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or len(text) > 20 or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return number


def duration(text: str) -> float:
    spelled = text.lower().replace(" ", "")
    spelled += "s" * spelled[-1:].isdecimal()
    if not re.fullmatch(r"(\d{1,9}(\.\d+)?[dhms])+", spelled):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 90s, 10m or 1h30m")
    return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)(\w)", spelled))
