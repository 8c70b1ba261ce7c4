"""An out-of-core array engine for JAX.

The public names are those in `__init__.pyi`. They load on first use, so that the command line can
answer without importing JAX.
"""

import lazy_loader

from ooc import forks as _forks

_forks.watch()
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
