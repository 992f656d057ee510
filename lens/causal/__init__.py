"""Measuring what a change does: ablation, patching and causal tracing."""
