"""What can go wrong at the site, and what an error of sbatch means for its pod.

The agent gets an error's message and the name of its class, and `provider.py` acts on the class.
sbatch has no exit codes that tell its errors apart, so they are told by their words.
The phrases are parts of the messages in Slurm's `slurm_errno.c`, in lower case.
"""

_FROM_THE_CONTROLLER = "job submission failed"
_LIMITS = ("maxsubmit", "grpsubmit", "maxjobcount", "rate limit exceeded")
# These go away by themselves, or when an administrator is done.
_PASSING = (
    "required partition not available",
    "partition configuration not available now",
    "partition in down state",
    "system submissions disabled",
    "operation is presently disabled",
    "required node not available",
    "nodes are busy",
    "ports are in use",
    "licenses currently unavailable",
    "reservation not usable now",
    "maintenance reservation",
    "max powered up nodes",
    "standby mode",
)
# These say nothing about the job, which may even have been made.
_COMMUNICATION_FAULTS = (
    "unable to contact",
    "unable to connect",
    "communication",
    "connection",
    "socket",
    "bytes were transmitted",
    "message send",
    "message receive",
    "unexpected message",
    "insane message",
    "header lengths",
    "incompatible versions",
    "authentication",
    "credential",
    "temporarily",
    "i/o error",
    "internal error",
)
_BAD_OPTIONS = ("invalid", "unrecognized", "ambiguous", "argument", "mutually exclusive")


class Failure(Exception):
    """A command or a check has failed at the site. If that was sbatch, it may have made a job."""


class NoJob(Failure):
    """sbatch has certainly made no job."""


class OverLimit(NoJob):
    """There are too many jobs for now."""


class Closed(NoJob):
    """Slurm takes no such job for now, as during maintenance."""


class JobRefused(NoJob):
    """Slurm will never take this job."""


def of_sbatch(message: str) -> Failure:
    """Classify what sbatch has said. Any verdict of the controller that is not listed is final."""
    lower = message.lower()

    def has(phrases: tuple[str, ...]) -> bool:
        return any(phrase in lower for phrase in phrases)

    if has(_LIMITS):
        return OverLimit(message)
    if has(_PASSING):
        return Closed(message)
    if has(_COMMUNICATION_FAULTS):
        return Failure(message)
    if _FROM_THE_CONTROLLER in lower or has(_BAD_OPTIONS):
        return JobRefused(message)
    return Failure(message)
