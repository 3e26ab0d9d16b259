"""The keys of `--provider-config`, and the checks of their values.

`JobOptions` is a set of options of sbatch. The top level, each namespace and each preset has one,
and `options.py` merges them for a pod.
"""

import math
import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from vknode import Guards
from vknode.contract.network import NetworkConfig
from vknode.podspec.values import parse_duration

# vknode relies on its own values for these, or on their absence.
_RESERVED = (
    "array chdir error export export-file get-user-env gid input job-name no-requeue"
    " open-mode output parsable quiet requeue test-only uid wait wrap"
)
_TIME = re.compile(r"(?:(?P<days>[0-9]+)-)?(?P<clock>[0-9]+(?::[0-9]+){0,2})")
_MINUTES_PER_DAY = 24 * 60
_HOUR = 3600


def minutes_of(time: str) -> float:
    """Return the minutes of a time limit as Slurm writes it. Raises ValueError."""
    if time.lower() in ("0", "infinite", "unlimited"):
        return math.inf
    found = _TIME.fullmatch(time)
    if not found:
        raise ValueError(f"{time!r} is not a time such as 30 (minutes), 2:00:00 or 1-12:00")
    days = int(found["days"] or 0)
    parts = [int(part) for part in found["clock"].split(":")]
    begins_with_hours = found["days"] or len(parts) == 3
    units = (60, 1, 1 / 60) if begins_with_hours else (1, 1 / 60)
    minutes = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return days * _MINUTES_PER_DAY + minutes


def _check_option(text: str) -> str:
    name = text.lower().removeprefix("--")
    if not re.fullmatch(r"[a-z][a-z-]*", name):
        raise ValueError("must be the long name of an option of sbatch, such as constraint")
    if name in _RESERVED.split():
        raise ValueError(f"vknode needs control of --{name}")
    return name


def _check_time(text: str) -> str:
    minutes_of(text)
    return text


def _check_scratch_dir(text: str) -> str:
    """Refuse the characters that separate the paths in Apptainer's options."""
    if not text.startswith(("/", "$")) or re.search(r"[\\:,\n]", text):
        raise ValueError(r"must begin with / or with a variable, and have none of \ : and ,")
    return text


def _check_work_dir(text: str) -> str:
    """Refuse the characters that mean something to sbatch, to Apptainer, or in squeue's answer."""
    if not text.startswith("/") or re.search(r"[%\\|:,\n]", text):
        raise ValueError(r"must be an absolute path with none of % \ | : and ,")
    return str(PurePosixPath(text))


def _check_destination(text: str) -> str:
    words = shlex.split(text)
    if not words or words[-1].startswith("-"):
        raise ValueError("must be [USER@]HOST, after any options of ssh")
    return text


def _true_as_empty(value: object) -> object:
    """Let `exclusive: true` stand for an option that takes no value."""
    return "" if value is True else value


def _as_keyword(value: object) -> str:
    return str(value).strip().lower()


def _as_script(value: object) -> object:
    """Accept a list of lines as well as a text, and the line ends of Windows."""
    if isinstance(value, list):
        value = "\n".join(map(str, value))
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return value


def _as_words(value: object) -> object:
    """Accept a text with commas or spaces as well as a list."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return value


_Option = Annotated[str, AfterValidator(_check_option)]
_Seconds = Annotated[float, BeforeValidator(parse_duration)]


class JobOptions(BaseModel):
    """These are options of sbatch: the defaults, those of a namespace, or a preset."""

    model_config = Guards.model_config | {"coerce_numbers_to_str": True}

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time_limit: Annotated[str, AfterValidator(_check_time)] | None = None
    options: dict[_Option, Annotated[str | None, BeforeValidator(_true_as_empty)]] = {}
    """Other options of sbatch. One that takes no value has an empty one."""

    def by_option(self) -> dict[str, str]:
        """Return a new dict of all the values by sbatch's names. The keys above beat `options`."""
        merged = {name: value or "" for name, value in self.options.items()}
        named = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "time": self.time_limit,
        }
        for name, value in named.items():
            if value:
                merged[name] = value
        return merged


class SlurmConfig(NetworkConfig, JobOptions):
    """This says how to reach one Slurm cluster, and how to run pods there."""

    work_dir: Annotated[str, AfterValidator(_check_work_dir)]
    scratch_dir: Annotated[str, AfterValidator(_check_scratch_dir)] | None = None
    ssh: Annotated[str, AfterValidator(_check_destination)] | None = None
    runtime: Annotated[Literal["apptainer", "none"], BeforeValidator(_as_keyword)] = "apptainer"
    python: str = Field(default="python3", min_length=1)
    setup: Annotated[str, BeforeValidator(_as_script)] = ""
    per_namespace: dict[str, JobOptions] = {}
    presets: dict[str, JobOptions] = {}
    allowed_options: Annotated[list[_Option], BeforeValidator(_as_words)] = ["constraint", "time"]
    poll_interval: Annotated[_Seconds, Field(gt=0, le=_HOUR)] = 10
    keep_unused_for: Annotated[_Seconds, Field(ge=2 * _HOUR)] = 720 * _HOUR
    _pods_choose_network: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_one_cluster(self) -> Self:
        pods_may_choose = "clusters" in self.allowed_options
        is_overridden = any("clusters" in override.options for override in self._overrides())
        names_several = "," in self.cluster() or self.cluster() == "all"
        if pods_may_choose or is_overridden or names_several:
            raise ValueError("a node has one cluster: name it only in the top level's `options`")
        return self

    def cluster(self) -> str:
        """Return the name that Slurm's commands get as `--clusters`, if any."""
        return self.options.get("clusters") or ""

    def partitions(self) -> list[str]:
        """Return every partition that the config names. The empty name is for Slurm's default."""
        names = self.by_option().get("partition", "").split(",")
        for override in self._overrides():
            listed = override.by_option().get("partition")
            if listed:
                names.extend(listed.split(","))
        return names

    def _overrides(self) -> list[JobOptions]:
        return [*self.per_namespace.values(), *self.presets.values()]
