"""The `--home` that each of this laptop's sessions was opened with, for an `--attach` without it.

The record is here and not on the host, where nothing of ours may go outside the chosen home.
"""

import contextlib
import dataclasses
from collections.abc import Iterable

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.hosts.launchers.address import Address

_MOST_ENTRIES = 500


def remember(address: Address, id_and_name: Iterable[str]) -> None:
    """Record a session's home. A name stands for the last session that had it."""
    before = _load()
    keys = [_key(address, each) for each in id_and_name if each]
    homes = {key: place for key, place in before.items() if key not in keys}
    if address.home:
        homes |= dict.fromkeys(keys, address.home)
    if homes != before:
        with contextlib.suppress(KCoralError):  # The session works without it.
            newest = dict(list(homes.items())[-_MOST_ENTRIES:])
            home.store(home.folder("client", "homes.json"), {"homes": newest})


def with_home_of(address: Address, id_or_name: str) -> Address:
    """The address, with the home of that session if it has none of its own."""
    if address.home:
        return address
    return dataclasses.replace(address, home=_load().get(_key(address, id_or_name), ""))


def _key(address: Address, id_or_name: str) -> str:
    return f"{address} {id_or_name.casefold()}"


def _load() -> dict[str, str]:
    with contextlib.suppress(KCoralError):
        if stored := home.load(home.folder("client", "homes.json"), "homes"):
            return dict(stored["homes"])
    return {}
