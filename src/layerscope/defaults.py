"""Defaults that the command line shows in its help, kept free of heavy imports."""

A_MASK = "a mask"  # stands for positions that no command can spell
DEFAULT_WORKSPACE = "layerscope-results"
DEFAULT_TOP_K = 20
DEFAULT_CONTEXT = 128
DEFAULT_CONFIRMED = 10  # of a zero ablation's strongest components
DEFAULT_PORT = 8501
NOTES_FILE = "layerscope-notes.jsonl"
TEST_TOKENS = 8192  # of held-out text, in `memory`
TASK_TOKENS = 30_000  # for each task, in `roles`
