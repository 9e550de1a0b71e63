"""Commands, configuration, file readers, Ray and MLflow. `train` is a whole run, and `Predictor` scores batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import TrainedRun, train
    from pipeline.predictor import Predictor

__version__ = "0.3.0"
__all__ = ["Predictor", "TrainedRun", "train"]

_LAZY_MODULES = {"Predictor": "predictor", "TrainedRun": "api", "train": "api"}


def __getattr__(name: str) -> Any:
    """Import the public names on first use, to keep `import pipeline` fast."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
