"""From a site's config and a pod to the arguments of sbatch and Apptainer."""

import re

import pytest
import yaml
from pydantic import ValidationError

from tests.support.agents import ROOT
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.formats.pod_file import pod_from
from vknode.providers.slurm.images import image_source
from vknode.providers.slurm.options import chosen_options, sbatch_arguments

FLAGS, IMAGE_ROOT = "slurm-job.vk.io/flags", "slurm-job.vk.io/image-root"
MIB = 2**20
UNLIMITED = {"": {"max_time": "UNLIMITED"}}


def config(**keys):
    return SlurmConfig.model_validate({"workDir": "/w", **keys})


def manifest(annotations=None, **spec):
    metadata = {"namespace": "team", "name": "p", "uid": "u", "annotations": annotations or {}}
    return {"metadata": metadata, "spec": spec}


def request(mains, inits=(), annotations=None, spec=None, rules=None, **keys):
    """Each container is its requests, its limits and, for a sidecar, a third item."""
    every = {f"c{number}": needs for number, needs in enumerate([*inits, *mains])}
    specs = [
        {"name": name, "image": "i"} | ({"restartPolicy": "Always"} if needs[2:] else {})
        for name, needs in every.items()
    ]
    empty = {"command": [], "args": [], "env": {}, "mounts": []}
    staged = {
        "manifest": manifest(
            annotations,
            initContainers=specs[: len(inits)],
            containers=specs[len(inits) :],
            **spec or {},
        ),
        "containers": {n: empty | {"requests": c[0], "limits": c[1]} for n, c in every.items()},
        "address": "ADDRESS",
        "hostname": "",
        "domain": "cluster.local",
        "volumes": {},
    }
    return set(sbatch_arguments(config(**keys), pod_from(staged, ()), rules or {}))


def cpu(cores, *sidecar):
    return {"cpu": cores}, {}, *sidecar


@pytest.mark.parametrize(
    ("mains", "inits", "cpus"),
    [
        ([({}, {})], [], 1),
        ([cpu(0.1), cpu(0.2), cpu(2.7)], [], 3),
        ([cpu(1), cpu(0.1)], [], 2),
        ([cpu(1)], [cpu(4), cpu(2)], 4),
        ([cpu(1)], [cpu(4), cpu(2, "sidecar")], 4),
        ([cpu(1)], [cpu(2, "sidecar"), cpu(4)], 6),
        ([cpu(5)], [cpu(4), cpu(2, "sidecar")], 7),
    ],
)
def test_cpus_follow_the_rule_for_init_containers_and_sidecars(mains, inits, cpus):
    assert f"--cpus-per-task={cpus}" in request(mains, inits)


def test_memory_is_the_limit_and_a_share_for_the_runner():
    needs = {"memory": 100 * MIB}, {"memory": 200 * MIB, "nvidia.com/gpu": 2}
    assert {"--mem=360M", "--gres=gpu:2"} <= request([needs])
    chosen = request([needs], options={"mem-per-cpu": "1G", "gpus": "a100:2"})
    assert [word for word in chosen if word.startswith(("--mem=", "--gres="))] == []


def memory(mebibytes, cores=0):
    return {"memory": mebibytes * MIB, "cpu": cores}, {}


def values(option, words):
    return [word.partition("=")[2] for word in words if word.startswith(f"--{option}=")]


@pytest.mark.parametrize(
    ("mains", "default", "asked"),
    [
        ([cpu(1), memory(10)], {"memory_per_cpu": 4000}, []),
        ([cpu(1), memory(10)], {}, []),
        ([cpu(63), memory(10, 1)], {"memory_per_node": 256000}, []),
        ([cpu(1), memory(10)], {"memory_per_cpu": 300}, [f"{300 + 10 + 224}M"]),
        ([memory(8000, 2), cpu(0.1)], {"memory_per_cpu": 1000}, [f"{8000 + 1000 + 224}M"]),
        ([memory(8000), cpu(2)], {"memory_per_node": 3000}, [f"{8000 + 3000 + 224}M"]),
        ([memory(70000), cpu(0)], {"memory_per_node": 128000}, [f"{70000 + 2048 + 224}M"]),
        ([memory(10), memory(20)], {"memory_per_cpu": 4000}, [f"{30 + 224}M"]),
    ],
)
def test_a_container_that_names_no_memory_gets_the_sites_default(mains, default, asked):
    assert values("mem", request(mains, rules={"": default})) == asked


def test_each_layer_overrides_those_before_it():
    site = config(
        partition="site",
        account="site",
        qos="site",
        timeLimit=10,
        perNamespace={"team": {"account": "team", "qos": "team"}, "other": {"partition": "other"}},
        presets={"big": {"qos": "preset", "timeLimit": 20}},
    )
    own = {"slurm.vknode/preset": " big ", "slurm.vknode/Time": "30"}
    chosen = chosen_options(site, manifest(own))
    assert chosen == {"partition": "site", "account": "team", "qos": "preset", "time": "30"}


@pytest.mark.parametrize(
    ("limit", "deadline", "time"),
    [(None, 61, "2"), ("1:00:00", 3601, "1:00:00"), ("1-0", 3601, "61"), ("UNLIMITED", 1, "1")],
)
def test_a_deadline_only_shortens_the_time_limit(limit, deadline, time):
    spec = {"activeDeadlineSeconds": deadline}
    words = request([cpu(1)], spec=spec, rules=UNLIMITED, timeLimit=limit)
    assert values("time", words) == [time]


def test_a_deadline_is_no_time_limit_where_the_site_chooses_the_partition():
    rules = {"short": {"max_time": "10:00"}}
    assert (
        values("time", request([cpu(1)], spec={"activeDeadlineSeconds": 9999}, rules=rules)) == []
    )


def test_the_time_limit_leaves_room_for_the_grace_period_after_the_deadline():
    spec = {"activeDeadlineSeconds": 600, "terminationGracePeriodSeconds": 90}
    assert {"--time=12", "--signal=B:URG@91"} <= request([cpu(1)], spec=spec, rules=UNLIMITED)


@pytest.mark.parametrize(
    ("partition", "time"), [(None, "60"), ("short,long", "1440"), ("open", "10080")]
)
def test_a_deadline_is_cut_to_the_partitions_limit(partition, time):
    limits = {"": "01:00:00", "short": "10:00", "long": "1-00:00:00", "open": "UNLIMITED"}
    rules = {name: {"max_time": limit} for name, limit in limits.items()}
    week = {"activeDeadlineSeconds": 7 * 24 * 3600}
    assert values("time", request([cpu(1)], spec=week, rules=rules, partition=partition)) == [time]


@pytest.mark.parametrize("value", [None, "", True])
def test_an_option_with_no_value_is_sent_bare(value):
    assert "--use-min-nodes" in request([cpu(1)], options={"use-min-nodes": value})


def test_a_pods_empty_value_never_swallows_the_next_option():
    annotations = {"slurm.vknode/constraint": " ", FLAGS: "--use-min-nodes -t 5"}
    allowed = "constraint time use-min-nodes"
    words = request([cpu(1)], annotations=annotations, allowedOptions=allowed)
    assert {"--use-min-nodes", "--time=5"} <= words
    assert [word for word in words if "constraint" in word] == []


def test_interlinks_flavor_is_a_preset_and_its_job_name_is_accepted():
    annotations = {"slurm-job.vk.io/flavor": "big", FLAGS: "--job-name=mine -J mine"}
    site = config(presets={"big": {"qos": "high"}})
    assert chosen_options(site, manifest(annotations)) == {"qos": "high"}


@pytest.mark.parametrize("text", ["1m 30s", "1M30S", " 90 ", 90])
def test_a_duration_is_read_as_people_type_it(text):
    assert config(pollInterval=text).poll_interval == 90


def test_interlinks_flags_are_read_as_sbatch_reads_them():
    flags = {FLAGS: "--constraint 'a b'\r\n -t30 --exclusive -p gpu --comment=--wrap=x"}
    allowed = "constraint, time, --exclusive partition comment"
    words = request([({}, {})], annotations=flags, allowedOptions=allowed)
    assert words >= {"--constraint=a b", "--time=30", "--exclusive", "--partition=gpu"}
    assert "--comment=--wrap=x" in words


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"slurm.vknode/account": "theirs"}, "--account is not in `allowedOptions`"),
        ({FLAGS: "-A theirs"}, "--account is not in"),
        ({FLAGS: "--acc=theirs"}, "--acc is not in"),
        ({FLAGS: "script.sh"}, "'script.sh', which is no long option"),
        ({FLAGS: "-C 'a"}, "No closing quotation"),
        ({"slurm.vknode/constraint": "a\n#SBATCH --uid=0"}, "control character"),
        ({"slurm-job.vk.io/pre-exec": "module load x"}, "pre-exec .* an init container"),
        ({"slurm-job.vk.io/mpi-flags": "-np 2"}, "mpi-flags .* run mpirun"),
        ({"slurm-job.vk.io/singularity-mounts": "-B /a"}, "mounts .* `allowedHostPaths`"),
        ({"slurm-job.vk.io/singularity-options": "--nv"}, "options .* a limit of GPUs"),
        ({"slurm-job.vk.io/unknown": "1"}, "unknown is not carried out"),
        ({"slurm.vknode/time": "1h"}, "'1h' is not a time"),
        ({"slurm.vknode/preset": "huge"}, "no preset 'huge'; the presets are: big"),
    ],
)
def test_a_pods_bad_choice_is_named(annotations, cause):
    with pytest.raises(ValueError, match=cause):
        chosen_options(config(presets={"big": {}}), manifest(annotations))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"workDir": "~/work"}, "absolute path"),
        ({"workDir": "/work/%u"}, "none of %"),
        ({"ssh": "login -v"}, r"\[USER@\]HOST"),
        ({"allowedOptions": ["wrap"]}, "needs control of --wrap"),
        ({"options": {"-p": "gpu"}}, "long name"),
        ({"timeLimit": "two hours"}, "is not a time"),
        ({"scratchDir": "scratch"}, "must begin with /"),
        ({"options": {"clusters": "a,b"}}, "a node has one cluster"),
        ({"presets": {"far": {"options": {"clusters": "a"}}}}, "a node has one cluster"),
        ({"keepUnusedFor": "30 days"}, "must be a duration"),
        ({"pollInterval": "0s"}, "greater than 0"),
        ({"presets": {"big": {"partiton": "gpu"}}}, "partiton"),
    ],
)
def test_a_bad_config_is_named(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        config(**keys)


@pytest.mark.parametrize(
    ("root", "image", "source"),
    [
        ("", "busybox:1", "docker://busybox:1"),
        ("", f"a/b:1@sha256:{'0' * 64}", f"docker://a/b@sha256:{'0' * 64}"),
        ("docker://mirror.example/", "app", "docker://mirror.example/app"),
        (" /cvmfs/images ", "app.sif", "/cvmfs/images/app.sif"),
        ("/cvmfs/images", "oras://r.example/app", "oras://r.example/app"),
    ],
)
def test_where_an_image_comes_from(root, image, source):
    assert image_source(manifest({IMAGE_ROOT: root}), image) == source


@pytest.mark.parametrize("image", ["--force", "https://example.com/a.sif", "a b"])
def test_an_image_name_cannot_steer_apptainer(image):
    with pytest.raises(ValueError, match="image"):
        image_source(manifest(), image)


def test_the_documented_configs_are_valid_and_show_every_key():
    page = (ROOT / "docs/slurm.md").read_text()
    blocks = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", page, re.S)]
    overlay = yaml.safe_load((ROOT / "deploy/slurm/slurm.yaml").read_text())
    assert len([config(**keys) for keys in (*blocks, overlay) if "kind" not in keys]) == 4
    guards = SlurmConfig.__bases__[0].model_fields
    keys = (field.alias for name, field in SlurmConfig.model_fields.items() if name not in guards)
    assert [key for key in keys if f"`{key}`" not in page] == []
