"""The `vknode` command."""
