"""The built-in back ends, and the loading of any back end by name."""
