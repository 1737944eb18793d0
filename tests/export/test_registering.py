import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import potstill
from potstill.artifact import Artifact
from tests.handmade import UNTIMED, handmade
from tests.support import photo


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def client(database, monkeypatch):
    """A real MLflow on SQLite, which keeps its files in the working folder."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.chdir(database.parent)
    return pytest.importorskip("mlflow").MlflowClient()


def test_a_run_is_logged_and_registered_and_then_teaches(client, trained, recipe, tmp_path):
    summary = potstill.run(recipe, tmp_path, overrides=["report.register_as=colours@champion"])
    version = client.get_model_version_by_alias("colours", "champion")
    run = client.get_run(version.run_id)
    assert (run.info.status, version.tags["potstill_model_id"]) == ("FINISHED", summary["model_id"])
    assert (run.data.params["student.epochs"], run.data.params["teachers.1.mode"]) == ("3", "lora")
    assert run.data.metrics["ensemble/colour/accuracy"] == pytest.approx(
        next(row for row in summary["results"] if row["role"] == "ensemble")["heads"]["colour"]["value"]
    )
    logged = {file.path for file in client.list_artifacts(version.run_id)}
    assert logged == {"model", "recipe.yaml", "report.html", "summary.json"}
    model = potstill.load("models:/colours@champion", backend="torch", device="cpu")
    assert (model.model_id, model.predict(photo(1, "green"))[0]["colour"]) == (summary["model_id"], "green")
    plan = potstill.prepare(recipe, overrides={"teachers": [{"backbone": "models:/colours@champion", "mode": "ready"}]})
    assert len(plan.data.seen_by_teachers)


def test_a_challenger_is_gated_against_the_champion_and_promoted(client, table, tmp_path, cli):
    good, bad = handmade(tmp_path / "good"), handmade(tmp_path / "bad", acts_as={"red": "blue", "blue": "red"})
    assert cli("register", good, "rooms@champion").out == "models:/rooms/1\n"
    assert cli("register", bad, "rooms@challenger").out == "models:/rooms/2\n"
    result = potstill.gate("models:/rooms@challenger", table, baseline="models:/rooms@champion", policy=UNTIMED)
    assert (result["verdict"], result["baseline"]) == ("fail", "models:/rooms@champion")
    assert result["baseline_id"] == Artifact.open(good).id
    assert cli("register", "models:/rooms@challenger", "rooms@champion").out == "models:/rooms/2\n"
    assert potstill.load("models:/rooms@champion").model_id == Artifact.open(bad).id
    assert potstill.load("models:/rooms/1").model_id == Artifact.open(good).id
    assert cli("export", "models:/rooms/1", "--strip").code == 2
    assert cli("export", "models:/rooms/1", "--triton", tmp_path / "triton").code == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("models:/absent@champion", "MLflow cannot fetch"), ("models:/rooms", "names no version")]
)
def test_a_wrong_name_in_the_registry_is_bad_input(client, name, cause):
    with pytest.raises(potstill.BadInput, match=cause):
        potstill.load(name)


@pytest.mark.parametrize(
    ("name", "cause"), [("rooms", "set MLFLOW_TRACKING_URI"), ("rooms@v1", "cannot be registered")]
)
def test_a_run_that_could_not_register_stops_before_it_trains(recipe, tmp_path, monkeypatch, name, cause):
    pytest.importorskip("mlflow")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(potstill.BadInput, match=cause):
        potstill.run(recipe, tmp_path / "run", overrides={"report.register_as": name})
    assert not (tmp_path / "run").exists()


@pytest.fixture
def site(tmp_path):
    """The address at which `tmp_path` is served, and the paths that are asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_model_is_opened_by_url_or_from_an_archive_and_fetched_once(tmp_path, site, cli):
    (url, asked), model = site, handmade(tmp_path / "model")
    shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path, "model")
    photo(1, "green").save(tmp_path / "photo.jpg")
    for name in (f"{url}/model", url, f"{url}/model/model.fp32.onnx", f"{url}/packed.zip", tmp_path / "packed.zip"):
        result = cli("predict", name, tmp_path / "photo.jpg")
        assert (",green," in result.out, f"model {Artifact.open(model).id}" in result.err) == (True, True)
    asked.clear()
    assert Artifact.open(f"{url}/model").name == f"{url}/model"
    assert set(asked) == {"/model/potstill.json"}


@pytest.mark.parametrize(
    ("listed", "cause"),
    [("model.fp32.onnx", "does not match its recorded hash"), ("absent", "does not exist"), ("../x", "is damaged")],
)
def test_a_broken_upload_is_refused(tmp_path, site, listed, cause):
    manifest = handmade(tmp_path / "model") / "potstill.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": {listed: "0"}}))
    with pytest.raises(potstill.BadInput, match=cause):
        potstill.load(f"{site[0]}/model")
