"""Names and defaults that several packages share, kept free of heavy imports."""

import os

Location = str | os.PathLike[str]
FROM_PYTHON = "from_python"  # a manifest's field for what a Python caller gave, and no command can
A_MASK = "a mask"  # stands for positions that no command can spell
DEFAULT_WORKSPACE = "layerscope-results"
DEFAULT_PORT = 8501
NOTES_FILE = "layerscope-notes.jsonl"
