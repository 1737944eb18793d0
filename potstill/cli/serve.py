"""`potstill serve`."""

import os
import signal
import sys
from typing import Annotated

from typer import Option

import potstill
from potstill.cli import options as shared


def serve(
    model: shared.Model,
    port: Annotated[int, Option(help="The port to listen on. With 0, any free port is taken.")] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. With 0.0.0.0, other machines can connect.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, Option(help="Require this bearer token from clients. The default is the variable POTSTILL_TOKEN.")
    ] = None,
    queue: Annotated[
        int, Option(help="How many images may wait for the model. Further requests get the status 503.")
    ] = 256,
    backend: shared.Backend = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    threads: shared.Threads = None,
) -> None:
    """Label uploaded images over HTTP."""
    # After its orderly shutdown, uvicorn raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    running = shared.running_options(backend, precision, device, threads)
    token = os.environ.get("POTSTILL_TOKEN") if token is None else token
    potstill.serve(model, host=host, port=port, token=token, queue=queue, **running)
