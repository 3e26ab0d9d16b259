"""The tools that the login helper and the runner in a job both use.

Start in `directory.py`, which lists the files through which the two meet. `commands.py` runs
Slurm's programs, `engine.py` runs Apptainer, and both raise the errors of `failures.py`.
"""
