"""Talking to the API server. Objects are plain dicts."""
