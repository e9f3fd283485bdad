"""Who may connect to a listener, how many at once, and how much of their unfinished messages is held in memory."""

import ipaddress
import logging
import socket
import time
from collections.abc import Sequence
from typing import Any

log = logging.getLogger(__name__)

_OURSELVES = ("127.0.0.1", "::1")


class Gate:
    """For use on one event loop."""

    def __init__(
        self,
        name: str,
        allow: Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network],
        connections: int,
        buffered_bytes: int,
    ) -> None:
        self._name, self._allow, self._free_connections, self._free_bytes = name, allow, connections, buffered_bytes
        self._quiet_until = 0.0

    def enter(self, transport: Any) -> bool:
        """If so, `leave` must follow."""
        host = (transport.get_extra_info("peername") or ("0.0.0.0",))[0]
        address = ipaddress.ip_address(host.removeprefix("::ffff:").partition("%")[0])
        if self._allow and host not in _OURSELVES and not any(address in network for network in self._allow):
            return self._refuse(f"{address} is not on the allow-list")
        if self._free_connections <= 0:
            return self._refuse("the limit on connections is reached")
        self._free_connections -= 1
        # A sender that vanishes would otherwise keep its place for ever.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return True

    def leave(self) -> None:
        self._free_connections += 1

    def hold(self, more_bytes: int) -> bool:
        """Count them, or fewer if negative, and say whether there is room."""
        self._free_bytes -= more_bytes
        return self._free_bytes >= 0 or more_bytes <= 0 or self._refuse("the limit on buffered bytes is reached")

    def _refuse(self, reason: str) -> bool:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 10
            log.warning("%s refused a sender: %s", self._name, reason)
        return False
