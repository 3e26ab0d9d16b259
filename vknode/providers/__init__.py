"""The five built-in back ends. Each is a package, and starts in its `provider.py`."""
