"""What a back end implements, and the records that it exchanges with vknode."""
