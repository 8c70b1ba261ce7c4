"""Import an optional dependency, or name the extra that installs it."""

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """The module; `purpose` begins the error, as in "Reading 'a.h5'"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, which could not be imported. Install the extra ooc[{extra}]: "
            f'pip install ".[{extra}]" in a checkout of ooc.',
            name=package,
        ) from error
