"""`potstill.serve`."""

import ipaddress
import socket

from potstill.errors import BadInput, CannotMeasure, require_extra
from potstill.outputs import PathLike
from potstill.progress import say
from potstill.runtime.loading import load

_LAST_PORT = 65_535


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    queue: int = 256,
    backend: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> None:
    """Serve a model over HTTP until SIGINT or SIGTERM, and finish the requests that were accepted.

    With a `token`, clients must send it as a bearer token. `queue` is how many images may wait. The last four
    options are those of `load`.
    """
    require_extra("serve", "fastapi", "uvicorn", "httptools", "python_multipart", "prometheus_client")
    import numpy as np
    import uvicorn

    from potstill.server.app import make_app
    from potstill.server.connections import WatchedConnection

    if not 0 <= port <= _LAST_PORT or queue < 1:
        raise BadInput(
            f"--port is {port} and --queue is {queue}. Give a port up to {_LAST_PORT}, and a queue of 1 or more."
        )
    if token is not None and not token.strip():
        raise BadInput("The token is empty, which would let everyone in. Give one, or leave it out.")
    predictor = load(model, backend=backend, precision=precision, device=device, threads=threads)
    # A runtime may prepare each batch size when it first meets it, which no request should wait for.
    runner, size = predictor.runner, predictor.spec.input.size
    for images in (1, runner.batch_size):
        runner.run(np.zeros((images, size, size, 3), np.uint8))
    app = make_app(predictor, token and token.strip(), queue)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CannotMeasure(
            f"Cannot listen on {host}, port {port} ({error}). Give another --port or --host."
        ) from error
    with listener:
        # Without it, asyncio lets each answer's body wait 40 ms for the client to acknowledge its header.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = listener.getsockname()[:2]
        url_host = f"[{address}]" if ":" in address else address
        say(f"Serving with {predictor.runner.setup} at http://{url_host}:{port}")
        if not token and not ipaddress.ip_address(address).is_loopback:
            say("  Anyone who reaches this address can use it. Set POTSTILL_TOKEN to require a token.")
        config = uvicorn.Config(app, http=WatchedConnection, log_level="warning", access_log=False, ws="none")
        uvicorn.Server(config).run([listener])
