"""The shell lines that run the site's `setup`, and then its Python. This does no I/O.

The same lines run on the login node and in each job. They hold only the site's configuration.
"""

import shlex

from vknode.providers.slurm.config import SlurmConfig

# A shell that is neither interactive nor a login shell has no `module`. All of /etc/profile would
# define it too, but resets PATH and so undoes the modules that a job has inherited.
_DEFINE_MODULE = """\
for vknode_file in /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
  if ! type module >/dev/null 2>&1 && [ -r "$vknode_file" ]; then . "$vknode_file"; fi
done
"""
# This sources the array `vknode_lines`, and names the line that fails. Only a line of `setup`
# itself counts, not one of a file that it reads. `vknode_finished` shows that it ran to its end.
_RUN_SETUP = """\
vknode_failed() {
  trap - EXIT
  printf 'line %s of `setup` has failed: %s\\n' "$1" "${vknode_lines[$1 - 1]}" >&2
  exit 1
}
trap 'case $BASH_SOURCE in /dev/fd/*) vknode_failed $LINENO;; esac' ERR
trap 'echo "\\`setup\\` did not reach its end" >&2; exit 1' EXIT
. <(printf '%s\\n' "${vknode_lines[@]}" vknode_finished=1)
[ "${vknode_finished-}" ] || exit
trap - ERR EXIT
"""


def with_setup(config: SlurmConfig, *arguments: str) -> str:
    """Return a script for bash that ends by running Python with these arguments."""
    launch = shlex.join([config.python, *arguments])
    if not config.setup:
        return f"exec {launch}\n"
    lines = shlex.join(config.setup.split("\n"))
    setup = f"{_DEFINE_MODULE}vknode_lines=({lines})\n{_RUN_SETUP}"
    # On the login node, stdin and stdout are the connection, so `setup` must touch neither.
    return f"{{\n{setup}}} </dev/null >&2\nexec {launch}\n"
