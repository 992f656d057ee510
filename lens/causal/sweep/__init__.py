"""The sweep engine: many edits, each rerunning only what it can change."""
