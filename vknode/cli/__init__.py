"""The `vknode` command.

Start with `main`, which chooses one of the commands `run`, `dev`, `doctor` and `leader`. Each has
a `SUMMARY` and a `main` of the same shape: it catches signals (`process`), reads its settings
(`flags`), and only then imports the slow rest of vknode. So help and a bad flag answer quickly.
"""
