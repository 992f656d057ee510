"""layerscope: record, probe, ablate and browse the inside of a Transformer."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that the command
# line starts without torch and the library without Streamlit.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
