"""Labelled text: its readers, the named public sets and the built-in samples."""
