"""Probes outside the store: export, scoring and steering. None of it needs Ray."""
