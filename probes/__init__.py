"""Experiments on labelled data, and the studies that test claims."""
