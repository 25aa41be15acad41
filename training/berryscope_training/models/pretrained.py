"""Pretrained backbones."""

from pathlib import Path
from typing import Any

import timm
from torch import nn

from berryscope.errors import BerryscopeError


def load_pretrained_backbone(name: str, file: Path | None, **settings: Any) -> nn.Module:
    """Create the timm model `name` with pretrained weights from `file`, or else from Hugging Face."""
    try:
        source = {"file": str(file)} if file else None
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **settings)
    except Exception as error:  # timm lets through whatever the download or the file's reader raises
        cause = str(error).partition("\n")[0]
        raise BerryscopeError(
            f"{file or name}: the pretrained backbone can't be loaded ({cause}); "
            f"pass the model.safetensors of huggingface.co/timm/{name} as --backbone"
        ) from error
