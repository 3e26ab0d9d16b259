"""What a probe or a hook raises to blame the container. Any other error is no verdict on it."""


class CheckFailed(Exception):
    """The container gave the wrong answer, or none."""
