import os

_FIRST, _, _LAST = os.environ.get("SEEDS", "1-2").partition("-")
SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)
