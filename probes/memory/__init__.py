"""Tests of the claim that FFN layers are key-value memories (Geva et al. 2021 and 2022)."""
