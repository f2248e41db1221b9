"""The two editions of TensorRT that can build an engine."""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

from ..core._errors import ExportError, check_choice, explained

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}  # in order of preference


def installed_editions() -> dict[str, str]:
    """The version of each edition that is installed. Imports none of them."""
    found = (name for name, module in MODULES.items() if importlib.util.find_spec(module))
    return {name: _version(name) for name in found}


def choose_edition(wanted: str | None = None) -> str:
    if wanted is not None:
        check_choice("The TensorRT edition", wanted, list(MODULES))
    installed = installed_editions()
    if wanted is None and not installed:
        raise ExportError(
            "TensorRT is not installed. Run `pip install tensorrt` for any NVIDIA GPU, or "
            "`pip install tensorrt-rtx` for RTX cards, which also builds without a GPU."
        )
    if wanted is not None and wanted not in installed:
        raise ExportError(f"{wanted} is not installed. Run `pip install {wanted}`.")
    return wanted or next(iter(installed))


def import_edition(edition: str) -> Any:
    with explained(f"{edition} cannot be imported", "Install it again."):
        return importlib.import_module(MODULES[edition])


def _version(edition: str) -> str:
    for distribution in edition, f"{edition}-cu13", f"{edition}-cu12":
        for found in importlib.metadata.distributions(name=distribution):
            return found.version
    return "unknown"
