"""Primitives for tasks that wait on each other. They know nothing of Kubernetes."""
