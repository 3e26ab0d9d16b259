"""Keeping pods and the provider in step."""
