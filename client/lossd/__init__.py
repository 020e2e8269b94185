"""The client of lossd: classification losses and their gradients, computed on a server."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from lossd._client import AsyncClient, Client
from lossd._errors import DeadlineExceeded, Error, InvalidInput, Overloaded, Unauthenticated, Unavailable
from lossd._fit import ConvergenceWarning, Fit, FitOptions
from lossd._labels import SparseLabels, Teacher
from lossd._linear import Linear
from lossd._metrics.statistics import Statistics
from lossd._options import Options
from lossd._predict import Prediction, PredictOptions
from lossd._progress import Epoch
from lossd._protocol.credentials import TLS
from lossd._results import GradientCheck, Info, Result

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "AsyncClient",
    "Client",
    "ConvergenceWarning",
    "DeadlineExceeded",
    "Epoch",
    "Error",
    "Fit",
    "FitOptions",
    "GradientCheck",
    "Info",
    "InvalidInput",
    "Linear",
    "Options",
    "Overloaded",
    "PredictOptions",
    "Prediction",
    "Result",
    "SparseLabels",
    "Statistics",
    "Teacher",
    "Unauthenticated",
    "Unavailable",
]

# Pickles and tracebacks then show `lossd.Result`, which stays valid if a private module moves.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> _ModuleType:
    """Imports a framework integration on first access, so that `import lossd` loads no framework."""
    if name in ("torch", "jax", "sklearn"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
