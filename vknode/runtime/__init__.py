"""Turns a back end that can start and stop containers into a full provider."""
