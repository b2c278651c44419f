"""An inference server for large mixture-of-experts models on one box.

The public Python surface is what `__all__` lists. Every submodule is internal.
"""

from importlib.metadata import version

__version__ = version("hetero-moe")
__all__ = ["__version__"]
