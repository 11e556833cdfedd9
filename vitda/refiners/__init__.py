"""Pseudo-label refinement."""
