"""Run on the login node as `python -c`, with the work directory, the runner's and the node's.

It asks for the runner if that is not there yet. An old Python must get as far as saying so.
"""

import sys

if __name__ == "__main__":
    sys.path = list(filter(None, sys.path))  # not the user's home directory
    if sys.hexversion < 0x030B0000:
        sys.exit(sys.executable + " is older than 3.11: set `python`, or load a module in `setup`")

    import io
    import os
    import tempfile
    import zipfile
    from contextlib import suppress
    from pathlib import Path

    work_dir, runner, root = map(Path, sys.argv[1:])
    os.umask(0o077)
    try:
        runner.parent.mkdir(parents=True, exist_ok=True)
        if (owner := runner.parent.stat()).st_uid != os.getuid() or owner.st_mode & 0o022:
            raise OSError(str(runner.parent) + " can be changed by another user")
        print("\nvknode", "has" if (has_runner := runner.exists()) else "needs", flush=True)
        if not has_runner:
            archive = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
            with tempfile.TemporaryDirectory(dir=runner.parent) as scratch:
                zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(scratch, "new"))
                with suppress(OSError):  # another session was quicker
                    Path(scratch, "new").rename(runner)
    except OSError as error:
        sys.exit(f"set `workDir` to a directory that this user can write to: {error}")
    sys.path.insert(0, str(runner))

    import importlib

    importlib.import_module("vknode.slurm_runner.login").main(work_dir, root)
