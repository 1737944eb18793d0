"""Starting a script again in a network namespace that has only loopback, for servers that listen on every address."""

import os
import socket
import sys


def stay_on_loopback():
    """Returns only inside such a namespace. It needs Linux, `unshare` and `ip`."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    if os.environ.get("POTSTILL_UNSHARED"):
        sys.exit("The new network namespace has more than loopback.")
    os.environ["POTSTILL_UNSHARED"] = "1"
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
