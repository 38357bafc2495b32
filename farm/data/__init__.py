"""Reads rows from files and the Hub, builds prompts from them, and splits them by group."""
