"""A model's Triton repository in a real Triton: are its answers those of `predict`?

    micromamba create -p /tmp/python -c conda-forge python=3.12 pip
    /tmp/python/bin/pip install --no-deps nvidia-pytriton
    /tmp/python/bin/pip install "numpy<2" pillow pydantic onnxruntime
    python benchmarks/triton_server.py runs/houses/model /tmp/python

That package's Triton has the Python backend only. So the network's step keeps its config but for the backend, and runs
ONNX Runtime from Python. Triton runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import urllib3
from common import DATA, publish
from loopback import stay_on_loopback

import potstill
from potstill.data.images import find_images

URL = "http://127.0.0.1:8000/v2/models"
CLIENTS = 8
HTTP = urllib3.PoolManager(maxsize=CLIENTS, retries=False, timeout=120)
NETWORK = """
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, arguments):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))

    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(request, "pixels").as_numpy() for request in requests]
        ends, names = numpy.cumsum([len(part) for part in parts])[:-1], [o.name for o in self.session.get_outputs()]
        outputs = [numpy.split(values, ends) for values in self.session.run(names, {"pixels": numpy.vstack(parts)})]
        return [triton.InferenceResponse(list(map(triton.Tensor, names, values))) for values in zip(*outputs)]
"""


def start_triton(repository, prefix, scratch):
    (home,) = {path.resolve() for path in prefix.glob("lib/python3.*/site-packages/pytriton/tritonserver")}
    version = home.parents[2].name.removeprefix("python")
    # The stub finds its libraries from where it lies.
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", home / "backends/python")
    config = repository / "classifier_network/config.pbtxt"
    config.write_text(config.read_text().replace('"onnxruntime"', '"python"'))
    (repository / "classifier_network/1/model.py").write_text(NETWORK)
    options = [f"--model-repository={repository}", f"--backend-directory={home / 'backends'}"]
    options += ["--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"]
    environment = {"PATH": f"{prefix}/bin:{os.defpath}", "PYTHONHOME": str(prefix), "LD_LIBRARY_PATH": f"{prefix}/lib"}
    log = scratch / "triton.log"
    with log.open("w") as file:
        server = subprocess.Popen([home / "bin/tritonserver", *options], env=environment, stdout=file, stderr=file)
    for _ in range(600):
        with suppress(urllib3.exceptions.HTTPError):
            if HTTP.request("GET", f"{URL}/classifier/ready").status == 200:
                return server
        if server.poll() is not None:
            break
        time.sleep(0.2)
    server.terminate()
    raise SystemExit(log.read_text())


def ask(content, **request):
    """Sends one file, in Triton's binary form."""
    body = len(content).to_bytes(4, "little") + content
    image = {"name": "image", "shape": [1, 1], "datatype": "BYTES", "parameters": {"binary_data_size": len(body)}}
    header = json.dumps({"inputs": [image], **request}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    reply = HTTP.request("POST", f"{URL}/classifier/infer", body=header + body, headers=headers)
    answer = reply.json()
    return (
        {output["name"]: output["data"] for output in answer["outputs"]}
        if reply.status == 200
        else (reply.status, answer)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("python", type=Path, help="the environment that has nvidia-pytriton")
    arguments = parser.parse_args()
    stay_on_loopback()
    paths = [*list(find_images(DATA / "houses/images"))[::8], *find_images(DATA / "orientation")]
    model = potstill.load(arguments.model, backend="onnxruntime", precision="fp32", device="cpu")
    expected, head = model.runner.run_all(np.stack([model.pixels(path) for path in paths])), model.spec.heads[0]
    with tempfile.TemporaryDirectory() as folder:
        potstill.export_model(arguments.model, triton=Path(folder) / "repository")
        server = start_triton(Path(folder) / "repository", arguments.python, Path(folder))
        try:
            with ThreadPoolExecutor(CLIENTS) as clients:
                broken, *answers = clients.map(ask, [b"no image", *(path.read_bytes() for path in paths)])
            named = ask(paths[0].read_bytes(), outputs=[{"name": head.name, "parameters": {"classification": 1}}])
            (counts,) = HTTP.request("GET", f"{URL}/classifier_network/stats").json()["model_stats"]
            version = HTTP.request("GET", URL.removesuffix("/models")).json()["version"]
        finally:
            server.terminate()
            server.wait()
        log = (Path(folder) / "triton.log").read_text()
    if failures := [answer for answer in answers if isinstance(answer, tuple)]:
        raise SystemExit(f"{log}\n{len(failures)} requests failed, the first with {failures[0]}.")
    differences = {
        name: np.abs([answer[name] for answer in answers] - values).max() for name, values in expected.items()
    }
    rows = [[f"largest difference in `{name}`", f"{difference:.1g}"] for name, difference in differences.items()]
    rows.append(["images per batch of the network", f"{counts['inference_count'] / counts['execution_count']:.1f}"])
    rows += [["a file that is no image", broken], ["the first photo's class, by name", named[head.name]]]
    publish(f"Triton {version} against potstill, on {len(paths)} photos from {CLIENTS} clients", ["", ""], rows)


if __name__ == "__main__":
    main()
