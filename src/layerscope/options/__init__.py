"""Each experiment's options, declared once. Nothing here imports torch or pandas.

A declaration gives the function its keywords, the command its flags, the manifest its record, and
the reproduced command its spelling.
"""

from . import causal, indexing, inspecting, probing, studies

__all__ = ["causal", "indexing", "inspecting", "probing", "studies"]
