"""Translate the paths in a Lightning checkpoint that the other side has written.

`ModelCheckpoint` forgets its best scores when it resumes in what looks like another folder.
"""

from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values.context import Context

MODULES = "lightning.pytorch.callbacks", "pytorch_lightning.callbacks"


def translate(callbacks: Any, context: Context) -> None:
    owner = callbacks.ModelCheckpoint
    load = owner.load_state_dict

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        load(self, context.path_map.nested(state_dict))

    patches.of_process.replace(Patch.LIGHTNING_PATHS, owner, "load_state_dict", load_state_dict)
