"""Rows from files and the Hub, and splits that keep groups together."""
