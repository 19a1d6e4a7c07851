"""A debugger for world models and model-based agents.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so that commands start at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
