"""The keys of `--provider-config`."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, Literal

import durationpy
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from vknode import Guards

# vknode relies on its own values for these, or on their absence.
_RESERVED = (
    "array chdir clusters error export export-file get-user-env gid input job-name no-requeue"
    " open-mode output parsable quiet requeue test-only uid wait wrap"
)


def _option(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z-]*", name := name.lower().removeprefix("--")):
        raise ValueError("must be the long name of an option of sbatch, such as constraint")
    if name in _RESERVED.split():
        raise ValueError(f"vknode needs control of --{name}")
    return name


def minutes_of(time: str) -> float:
    """Of a time limit as Slurm writes it. Raises ValueError."""
    if time.lower() in ("0", "infinite", "unlimited"):
        return float("inf")
    if not (found := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)):
        raise ValueError(f"{time!r} is not a time such as 30 (minutes), 2:00:00 or 1-12:00")
    parts = list(map(int, found[2].split(":")))
    units = (60, 1, 1 / 60) if found[1] or len(parts) == 3 else (1, 1 / 60)
    return int(found[1] or 0) * 1440 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _time(text: str) -> str:
    minutes_of(text)
    return text


def _seconds(value: object) -> object:
    if isinstance(value, str) and re.search("[a-zA-Z]", value):
        return durationpy.from_str(value.strip().lower()).total_seconds()
    return value


def _work_dir(text: str) -> str:
    if not text.startswith("/") or re.search(r"[%\\|:,\n]", text):
        raise ValueError(r"must be an absolute path with none of % \ | : and ,")
    return str(PurePosixPath(text))


def _destination(text: str) -> str:
    if not (words := shlex.split(text)) or words[-1].startswith("-"):
        raise ValueError("must be [USER@]HOST, after any options of ssh")
    return text


def _lines(value: object) -> object:
    text = "\n".join(map(str, value)) if isinstance(value, list) else value
    return text.replace("\r\n", "\n") if isinstance(text, str) else text


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


_Option = Annotated[str, AfterValidator(_option)]


class JobOptions(BaseModel):
    """The defaults, those of a namespace, or a preset."""

    model_config = Guards.model_config | {"coerce_numbers_to_str": True}

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time_limit: Annotated[str, AfterValidator(_time)] | None = None
    options: dict[_Option, str | None] = {}
    """Other options of sbatch. One that takes no value has an empty one."""

    def by_option(self) -> dict[str, str]:
        named = {"partition": self.partition, "account": self.account, "qos": self.qos}
        given = {
            name: value for name, value in (named | {"time": self.time_limit}).items() if value
        }
        return {name: value or "" for name, value in self.options.items()} | given


class SlurmConfig(Guards, JobOptions):
    work_dir: Annotated[str, AfterValidator(_work_dir)]
    ssh: Annotated[str, AfterValidator(_destination)] | None = None
    runtime: Annotated[
        Literal["apptainer", "none"], BeforeValidator(lambda word: str(word).strip().lower())
    ] = "apptainer"
    python: str = Field(default="python3", min_length=1)
    setup: Annotated[str, BeforeValidator(_lines)] = ""
    per_namespace: dict[str, JobOptions] = {}
    presets: dict[str, JobOptions] = {}
    allowed_options: Annotated[list[_Option], BeforeValidator(_words)] = ["constraint", "time"]
    poll_interval: Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=3600)] = 10

    def partitions(self) -> list[str]:
        """All that it names. The empty name stands for Slurm's default."""
        others = (*self.per_namespace.values(), *self.presets.values())
        named = filter(None, (options.by_option().get("partition") for options in others))
        return ",".join([self.by_option().get("partition", ""), *named]).split(",")
