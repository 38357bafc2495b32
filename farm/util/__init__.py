"""Hashing, input limits, plug-in loading, and faster matrix products and memory management."""
