"""Flags and their help, made from the fields of a settings model.

The parser only gathers the text of each flag that is given. The model in `settings/model.py` then
adds the variables and the file, and converts and checks all of them alike. `go_flags.py` adds the
flags of Go's virtual-kubelet.
"""

import argparse
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from vknode.cli.go_flags import IgnoredFlag, add_go_flags, translate_go_flags
from vknode.errors import ConfigError
from vknode.settings.model import Settings
from vknode.settings.sources import GO_SPELLINGS, flag

# This is how `--help` groups the settings, and what it calls their values. A setting that is not
# listed here gets no flag.
TOPICS = {
    "Local cluster": {
        "kubernetes_version": "VERSION",
        "bin_dir": "DIR",
        "cluster_dir": "DIR",
        "detach": "BOOL",
        "stop": "BOOL",
        "load": "FILE",
        "component_arg": "NAME=FLAG",
        "disable": "PART,...",
    },
    "General": {"config": "FILE", "kubeconfig": "FILE", "context": "NAME"},
    "Provider": {"provider": "NAME", "provider_config": "FILE", "state_dir": "DIR"},
    "Nodes": {
        "node_name": "NAME",
        "nodes": "COUNT",
        "fleet_replica": "NUMBER",
        "manage_nodes": "SELECTOR",
        "manage_nodes_annotation": "KEY=VALUE",
        "node_ip": "IP,...",
        "node_address_type": "TYPE",
        "node_labels": "KEY=VALUE,...",
        "node_annotations": "KEY=VALUE,...",
        "provider_id": "ID",
        "os": "OS",
        "capacity": "RESOURCE=AMOUNT,...",
        "register_with_taints": "KEY=VALUE:EFFECT,...",
        "disable_taint": "BOOL",
        "adopt_node": "BOOL",
        "delete_node_on_exit": "BOOL",
    },
    "Pods": {
        "cluster_dns": "IP,...",
        "cluster_domain": "DOMAIN",
        "pod_api_server": "URL",
        "pod_sync_workers": "COUNT",
        "drain_timeout": "DURATION",
        "full_resync_period": "DURATION",
    },
    "Heartbeats": {
        "enable_node_lease": "BOOL",
        "lease_duration": "DURATION",
        "lease_renew_interval": "DURATION",
        "ping_interval": "DURATION",
        "ping_timeout": "DURATION",
        "ping_failure_threshold": "COUNT",
        "status_interval": "DURATION",
        "startup_timeout": "DURATION",
    },
    "Kubelet port": {
        "kubelet_port": "PORT",
        "kubelet_address": "IP,...",
        "tls_cert_file": "FILE",
        "tls_private_key_file": "FILE",
        "rotate_server_certificates": "BOOL",
        "certificate_signer": "NAME",
        "client_ca_file": "FILE",
        "stream_idle_timeout": "DURATION",
    },
    "Leader election": {
        "leader_elect": "BOOL",
        "leader_elect_namespace": "NAMESPACE",
        "leader_elect_lease_duration": "DURATION",
        "leader_elect_renew_deadline": "DURATION",
        "leader_elect_retry_period": "DURATION",
        "wait": "DURATION",
        "selector": "SELECTOR",
    },
    "Logs and metrics": {"metrics_addr": "HOST:PORT", "log_level": "LEVEL", "log_format": "FORMAT"},
}

_EPILOG = """\
Each flag --some-name is also the variable VKNODE_SOME_NAME, and a key in the
--config file. Flags override variables, which override the file."""


class FlagParser(argparse.ArgumentParser):
    """This parser has a flag for each setting of one command, and raises ConfigError."""

    def __init__(
        self,
        command: str,
        about: str,
        model: type[Settings],
        without: Collection[str] = (),
        help_for: Mapping[str, str] | None = None,
    ) -> None:
        """Make flags for the model's settings, except for those named in `without`.

        The help shows `about` as it is written. `help_for` replaces the help of some settings.
        """
        super().__init__(
            prog=f"vknode {command}",
            usage="%(prog)s [flags]",
            description=about,
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,  # or a default would override the other sources
        )
        self.ignored: list[IgnoredFlag] = []
        """`read` leaves here the flags that have no effect, for the command to log."""
        self._flags: list[str] = []

        fields = {name: field for name, field in model.model_fields.items() if name not in without}
        self._add_settings(fields, help_for or {})
        if "provider" in fields:  # only such a command can stand in for Go's virtual-kubelet
            add_go_flags(self)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return what the arguments give for each setting, as keywords for the model."""
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            self._refuse_unknown(unknown[0])
        settings, self.ignored = translate_go_flags(vars(given))
        return settings

    def error(self, message: str) -> NoReturn:
        """Raise ConfigError, where argparse would print its usage and exit."""
        raise ConfigError(f"{message}; see `{self.prog} --help`")

    def _add_settings(self, fields: Mapping[str, FieldInfo], help_for: Mapping[str, str]) -> None:
        for topic, value_names in TOPICS.items():
            group = self.add_argument_group(topic)  # the help leaves out one that stays empty
            for name, value_name in value_names.items():
                if name not in fields:
                    continue
                options = _options_for(fields[name])
                if name in help_for:
                    options["help"] = help_for[name]
                group.add_argument(flag(name), *_go_aliases(name), metavar=value_name, **options)
                self._flags.append(flag(name))

    def _refuse_unknown(self, argument: str) -> NoReturn:
        word, _, _ = argument.partition("=")
        message = f"{word}: unknown flag"
        close = difflib.get_close_matches(word.lower(), self._flags, n=1)
        if close:
            message += f" (is it {close[0]}?)"
        self.error(message)


def _go_aliases(name: str) -> list[str]:
    """Return the flags by which Go's virtual-kubelet knows a setting."""
    spellings = [spelling for spelling, target in GO_SPELLINGS.items() if target == name]
    return [spelling for spelling in spellings if spelling.startswith("-")]


def _options_for(field: FieldInfo) -> dict[str, Any]:
    """Return the keywords with which argparse's `add_argument` makes a setting's flag."""
    options: dict[str, Any] = {"help": field.description}
    if field.annotation is bool:
        # Both `--flag` and `--flag=false` work.
        options["nargs"] = "?"
        options["const"] = True
    elif get_origin(field.annotation) in (dict, tuple):
        options["action"] = "append"
    if field.default and isinstance(field.default, str | int):
        options["help"] += f" Default: {str(field.default).lower()}."
    return options
