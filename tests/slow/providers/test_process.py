import psutil

from tests.support.agents import run_vknode
from tests.support.waiting import until


def test_the_workloads_of_dev_end_with_it(control_plane, tmp_path):
    script = f"""
        kubectl run p --image=none --command -- sh -c 'echo $$$$ > {tmp_path}/pid; exec sleep 600'
        until [ -s {tmp_path}/pid ]; do sleep 0.1; done
    """
    flags = [
        "--provider=process",
        f"--state-dir={tmp_path}/kept",
        f"--bin-dir={control_plane.bin_dir}",
    ]
    done = run_vknode("dev", *flags, "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), "its end", 1)
    assert list(tmp_path.glob("kept/*/*")) == []
