"""Unique simulated addresses."""

from ipaddress import IPv4Network, IPv6Network

from vknode.contract.state import RetryLater


class AddressPool:
    def __init__(self, network: IPv4Network | IPv6Network) -> None:
        self._network = network
        self._holders: dict[str, str] = {}  # by address
        self._addresses: dict[str, str] = {}  # by holder

    def take(self, holder: str, published: str | None) -> str:
        """The holder's address: the one that it had before a restart, or else a free one."""
        if holder not in self._addresses:
            address = published or self._free(holder)
            self._addresses[holder], self._holders[address] = address, holder
        return self._addresses[holder]

    def release(self, holder: str) -> None:
        self._holders.pop(self._addresses.pop(holder, ""), None)

    def _free(self, holder: str) -> str:
        # Starting anywhere makes the search short, and a clash with another agent unlikely.
        size = self._network.num_addresses - 2
        for step in range(min(size, len(self._holders) + 1)):
            address = str(self._network[1 + (hash(holder) + step) % size])
            if address not in self._holders:
                return address
        raise RetryLater(f"every address in podCIDR {self._network} is in use", reason="NoAddress")
