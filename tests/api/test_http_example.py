import runpy
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from unittest import mock

import pytest

import promea
from tests.support import ROOT

TestClient = pytest.importorskip("fastapi.testclient").TestClient


@pytest.fixture
def model(tiny_run):
    return promea.load(tiny_run, precision="fp32")


@pytest.fixture
def client(model):
    example = runpy.run_path(str(ROOT / "examples" / "serve_http.py"))
    with TestClient(example["create_app"](model), raise_server_exceptions=False) as client:
        yield client


def post_images(client, *contents):
    return client.post("/predict", files=[("images", (f"{i}.png", x)) for i, x in enumerate(contents)])


def test_uploads_get_the_predictions_of_the_model(client, model, shapes):
    contents = [path.read_bytes() for path in sorted(shapes.glob("sketch/*/0.png"))]
    *rows, corrupt = post_images(client, *contents, b"corrupt").json()
    expected = model.predict(contents)
    assert [row["label"] for row in rows] == [x.label for x in expected]
    assert [row["confidence"] for row in rows] == pytest.approx([x.confidence for x in expected], abs=1e-4)
    assert (corrupt["path"], corrupt["label"]) == ("6.png", None) and corrupt["error"]
    assert client.get("/health").json()["classes"] == list(model.classes)
    assert (client.post("/predict").status_code, post_images(client, *[b"x"] * 257).status_code) == (422, 413)


def test_concurrent_requests_share_a_batch_and_survive_a_failed_one(client, model, shapes, monkeypatch):
    content, predict, has_started, may_fail = (
        next(shapes.glob("sketch/*/0.png")).read_bytes(),
        model.predict,
        Event(),
        Event(),
    )

    def fail_first_batch(images):
        if has_started.is_set():
            return predict(images)
        has_started.set()
        may_fail.wait(60)
        raise RuntimeError("injected")

    monkeypatch.setattr(model, "predict", mock.Mock(side_effect=fail_first_batch), raising=False)
    with ThreadPoolExecutor(4) as pool:
        requests = [pool.submit(post_images, client, content)]
        assert has_started.wait(60)
        requests += [pool.submit(post_images, client, content) for _ in range(3)]
        while client.get("/health").json()["queued_images"] < 3 and not requests[0].done():
            pass
        may_fail.set()
        assert [request.result().status_code for request in requests] == [500, 200, 200, 200]
    assert [len(call.args[0]) for call in model.predict.call_args_list] == [1, 3]
