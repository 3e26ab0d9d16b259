"""What crosses from one process to another. Each module has one format's writer and its reader.

    pod_file.py          `pod.json`, from the agent to a job          stored
    state_file.py        `state.json`, from a job to the agent        stored
    session_messages.py  exec, attach and port-forward, end to end    spoken by older jobs
    calls.py             the agent's calls to the login helper        free to change
    frames.py            the channel that carries streams to a job    free to change
    handshake.py         how that channel begins                      free to change

A job keeps the release that submitted it, perhaps for weeks, so every later agent must still read
and speak the first three. The login helper and the bridge are always of the agent's own release.

The last two are imported by a program with no libraries, so this file must import nothing.
"""
