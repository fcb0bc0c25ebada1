"""`kcoral-jupyter install-kernel`: a launcher entry for one machine."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from kcoral_jupyter import atomic, home
from kcoral_jupyter.errors import KCoralError, UsageError
from kcoral_jupyter.hosts.launchers import url as urls


def install(url: str, name: str, variables: Sequence[str] = ()) -> str:
    """Returns what to tell the user. The entry holds no token, and only names of `variables`."""
    target = urls.parse(url) if url.strip() else None
    label = name.strip() or (target.host or target.scheme if target else "")
    slug = re.sub(r"[^a-z0-9._-]+", "-", label.lower()).strip("-.")
    if label and (not slug or not label.isascii()):
        slug = f"{slug}-{label.encode().hex()[:16]}".lstrip("-")
    kernel = slug if name.strip() else f"kcoral-{slug}".rstrip("-")
    _refuse_to_replace_another(kernel)
    template = _installed_spec()
    spec = json.loads((template / "kernel.json").read_text("utf-8"))
    spec["argv"][0] = sys.executable
    if target and target.setup:  # Its lines may hold secrets, and every user can see a command.
        spec["env"] = {"KCORAL_URL": target.with_query}
    elif target:
        spec["argv"].append(f"--url={target.with_query}")
    spec["argv"] += [f"--env={each}" for each in variables]
    if label:
        spec["display_name"] += f" ({label})"
    spec["metadata"]["kcoral"] = {"format": home.FORMAT}
    try:
        with tempfile.TemporaryDirectory() as draft:
            shutil.copytree(template, draft, dirs_exist_ok=True)
            path = KernelSpecManager().install_kernel_spec(draft, kernel, user=True)
        # Jupyter's copying would show the file to everyone for a moment, whatever its mode.
        with atomic.replacing(Path(path, "kernel.json"), mode=0o600) as file:
            file.write(json.dumps(spec, indent=1).encode())
    except OSError as error:
        raise KCoralError(f"Cannot install the kernel: {error}") from None
    return f'Installed "{spec["display_name"]}" as the kernel {kernel}, in {path}'


def _installed_spec() -> Path:
    """The folder that the wheel put in the environment."""
    for file in metadata.files("kcoral-jupyter") or ():
        if file.name == "kernel.json":
            return Path(file.locate()).parent
    raise KCoralError("This installation has no kernel spec. Install kcoral-jupyter again.")


def _refuse_to_replace_another(kernel: str) -> None:
    existing = KernelSpecManager().get_all_specs().get(kernel)
    if existing and "kcoral" not in existing["spec"].get("metadata", {}):
        raise UsageError(f"Another kernel is already named {kernel}. Choose a different --name.")
