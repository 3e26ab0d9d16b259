"""The messages of a session: one exec, attach or port-forward. This does no I/O.

The two ends are `sessions.py` in the agent and `job/sessions.py` in the runner. Between them, a
stream of `frames.py` carries each message as a line of JSON. Data is in base64. A session goes so:

    runner  {"ready": true}
    agent   {"container": NAME, "command": […] or null to attach, "stdin": BOOL, "tty": BOOL}
            or {"port": N}, which is answered by {"ready": true} once the port is connected
    agent   {"stdin": DATA}, {"stdin": null} at its end, and {"size": [COLUMNS, ROWS]}
    runner  {"stdout": DATA} and {"stderr": DATA}, and at last {"exit": CODE} or {"error": TEXT}

A running job may be of an earlier release than the agent, so these messages must not change.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

OutputName: TypeAlias = Literal["stdout", "stderr"]


@dataclass(frozen=True)
class CommandRequest:
    """The agent asks to run a command in a container or, with no command, to attach to it."""

    container: str
    command: Sequence[str] | None
    has_stdin: bool
    tty: bool


@dataclass(frozen=True)
class PortRequest:
    """The agent asks for a connection to one of the pod's ports."""

    port: int


@dataclass(frozen=True)
class SessionInput:
    """The agent has data for the command or the port. None marks the end of the input."""

    data: bytes | None


@dataclass(frozen=True)
class SessionResize:
    """The user's terminal has a new size."""

    columns: int
    rows: int


@dataclass(frozen=True)
class SessionReady:
    """The runner has accepted the session, or has connected to the port."""


@dataclass(frozen=True)
class SessionOutput:
    """The runner has data from the command. What a port sends counts as `stdout`."""

    name: OutputName
    data: bytes


@dataclass(frozen=True)
class SessionExit:
    """The command has exited with this code. An attach or a port-forward ends with 0."""

    code: int


@dataclass(frozen=True)
class SessionFailure:
    """The runner could not carry out the request."""

    text: str


AgentMessage: TypeAlias = CommandRequest | PortRequest | SessionInput | SessionResize
RunnerMessage: TypeAlias = SessionReady | SessionOutput | SessionExit | SessionFailure


def encode_agent_message(message: AgentMessage) -> dict[str, Any]:
    match message:
        case CommandRequest(container, command, has_stdin, tty):
            return {"container": container, "command": command, "stdin": has_stdin, "tty": tty}
        case PortRequest(port):
            return {"port": port}
        case SessionInput(data):
            text = None if data is None else b64encode(data).decode()
            return {"stdin": text}
        case SessionResize(columns, rows):
            return {"size": [columns, rows]}


def decode_agent_message(fields: Mapping[str, Any]) -> AgentMessage:
    if "container" in fields:
        return CommandRequest(
            fields["container"], fields["command"], fields["stdin"], fields["tty"]
        )
    if "port" in fields:
        return PortRequest(fields["port"])
    if "size" in fields:
        return SessionResize(*fields["size"])
    if fields["stdin"] is None:
        return SessionInput(None)
    return SessionInput(b64decode(fields["stdin"]))


def encode_runner_message(message: RunnerMessage) -> dict[str, Any]:
    match message:
        case SessionReady():
            return {"ready": True}
        case SessionOutput(name, data):
            return {name: b64encode(data).decode()}
        case SessionExit(code):
            return {"exit": code}
        case SessionFailure(text):
            return {"error": text}


def decode_runner_message(fields: Mapping[str, Any]) -> RunnerMessage:
    if "ready" in fields:
        return SessionReady()
    if "error" in fields:
        return SessionFailure(fields["error"])
    if "exit" in fields:
        return SessionExit(int(fields["exit"]))
    if "stdout" in fields:
        return SessionOutput("stdout", b64decode(fields["stdout"]))
    return SessionOutput("stderr", b64decode(fields["stderr"]))
