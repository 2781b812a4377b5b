"""joulemesh tells how much energy a whole cluster used for a run, and what that bought."""

from importlib import import_module
from typing import TYPE_CHECKING

from joulemesh_proto import __version__
from joulemesh_proto.errors import InputError, JoulemeshError

__all__ = [
    "InputError",
    "JoulemeshError",
    "Report",
    "Run",
    "RunReport",
    "SoFar",
    "Usage",
    "__version__",
    "analyze",
    "edit",
    "load",
    "measure",
    "runs",
    "usage",
]

if TYPE_CHECKING:
    from joulemesh.api.block import Run, measure
    from joulemesh.api.results import Report, RunReport, analyze, load
    from joulemesh.api.stored import edit, runs
    from joulemesh.api.totals import Usage, usage
    from joulemesh.marks.progress import SoFar
else:
    # Every command imports this package, and none of them needs the API.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'joulemesh' has no attribute {name!r}")
        modules = {"Run": "block", "measure": "block", "edit": "stored", "runs": "stored"}
        modules |= {"SoFar": "block", "Usage": "totals", "usage": "totals"}
        return getattr(import_module(f"joulemesh.api.{modules.get(name, 'results')}"), name)

    def __dir__() -> list[str]:
        return __all__
