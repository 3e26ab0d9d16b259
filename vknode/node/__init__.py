"""Manages a Node: its lease, its ping and its status."""
