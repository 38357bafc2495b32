"""Probes on users' own labelled texts and chats."""
