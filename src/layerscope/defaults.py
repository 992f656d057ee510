"""Names and defaults that several packages share, kept free of heavy imports."""

A_MASK = "a mask"  # stands for positions that no command can spell
DEFAULT_WORKSPACE = "layerscope-results"
DEFAULT_PORT = 8501
NOTES_FILE = "layerscope-notes.jsonl"
