"""Fitting linear probes and erasers to a matrix of features."""
