"""Experiments on labelled data."""
