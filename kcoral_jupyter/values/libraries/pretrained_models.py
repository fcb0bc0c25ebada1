"""Pickle the models of transformers."""

import sys
from typing import Any

from kcoral_jupyter.values.codec import Identity
from kcoral_jupyter.values.libraries.tensors import TorchModuleCodec


class PretrainedModelCodec(TorchModuleCodec):
    """Codec for `PreTrainedModel`.

    Its constructor enters its class in a table. Without that, `output_hidden_states` gives None.
    """

    identity = Identity.ALWAYS

    def after_arrival(self, obj: Any) -> None:
        table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", {})
        dict.setdefault(table, str(type(obj)), getattr(obj, "_can_record_outputs", None))
