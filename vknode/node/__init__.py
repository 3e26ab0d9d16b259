"""Keeping a Node right: its lease, its ping and its status."""
