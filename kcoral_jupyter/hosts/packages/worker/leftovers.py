"""Find the packages that we have installed for a notebook which no longer has them.

A package's absence from a catalog is not enough. uv's temporary environments share one environment
on the host, and a package that one lacks may be in use by another's training. So the host remembers
each one's last catalog, and a package goes when it has left that.
"""

import sys
from pathlib import Path

from kcoral_jupyter import atomic
from kcoral_jupyter.hosts.bootstrap.private_env import names_in
from kcoral_jupyter.hosts.packages import installed
from kcoral_jupyter.hosts.packages.messages import Catalog
from kcoral_jupyter.hosts.packages.worker.plan import Situation, requirements


def find(catalog: Catalog, situation: Situation) -> list[str]:
    """The packages to uninstall. Any that the notebook still has will be offered again."""
    ours = {name for name, stamp in situation.matched.items() if stamp} & situation.present.keys()
    if not (absent := ours - situation.notebook.keys()):
        return []
    record = _record(catalog)
    had = record.read_text().split() if record.exists() else []
    modules = {name: set(installed.modules_of(situation.present[name])) for name in ours}
    wanted = {module for each in catalog.packages for module in each.modules}
    # A fork under another name has the files of what it stands in for.
    gone = {name for name in absent if name in had or modules[name] & wanted}
    # The host's build of torch, or what the user has installed here, may need one all the same.
    for name in situation.present.keys() - ours:
        gone -= set(names_in([each.name for each in requirements(situation.present[name], "")]))
    # Uninstalling takes away the files that two packages share.
    shared = {module for name in gone for module in modules[name]}
    return sorted(gone | {name for name in ours if modules[name] & shared})


def remember(catalog: Catalog) -> None:
    """Record what the notebook has now, once its leftovers have gone."""
    atomic.write(_record(catalog), " ".join(each.name for each in catalog.packages).encode())


def _record(catalog: Catalog) -> Path:
    return Path(sys.prefix, "catalogs", f"{Path(catalog.environment).name}.txt")
