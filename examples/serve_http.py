"""Serve a run over HTTP with FastAPI. Concurrent uploads share one batch.

pip install fastapi uvicorn python-multipart
python examples/serve_http.py runs/photo
curl -F images=@cat.jpg -F images=@dog.png localhost:8000/predict
"""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, UploadFile

import promea

MAX_BATCH_SIZE = 32
MAX_QUEUED_IMAGES = 256
MAX_IMAGE_BYTES = 20_000_000

type Job = tuple[UploadFile, asyncio.Future[promea.Prediction]]


async def process_batches(model: promea.Model, queue: asyncio.Queue[Job]) -> None:
    """A batch is whatever arrived during the previous one, so an idle server adds no delay."""
    while True:
        jobs = [await queue.get()]
        jobs += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH_SIZE - 1))]
        jobs = [(upload, future) for upload, future in jobs if not future.cancelled()]
        results: Any
        try:
            results = await asyncio.to_thread(model.predict, [await upload.read() for upload, _ in jobs])
        except Exception as error:  # it fails these requests, and not the server
            results = [error] * len(jobs)
        for (_, future), result in zip(jobs, results, strict=True):
            if not future.cancelled():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)


def create_app(model: promea.Model) -> FastAPI:
    queue: asyncio.Queue[Job] = asyncio.Queue()

    @asynccontextmanager
    async def run_worker(app: FastAPI) -> AsyncIterator[None]:
        model.predict(np.zeros((16, 16, 3), np.uint8))  # the first call prepares the optimized weights
        worker = asyncio.create_task(process_batches(model, queue))
        yield
        worker.cancel()

    app = FastAPI(lifespan=run_worker)

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        return {"status": "ok", "classes": model.classes, "queued_images": queue.qsize()}

    @app.post("/predict")
    async def predict_images(images: list[UploadFile]) -> list[dict[str, Any]]:
        """Return one object per image, in order. That of an unreadable image has `error` set."""
        if len(images) > MAX_QUEUED_IMAGES or any((image.size or 0) > MAX_IMAGE_BYTES for image in images):
            raise HTTPException(
                413, f"expected at most {MAX_QUEUED_IMAGES} images of {MAX_IMAGE_BYTES} bytes"
            )
        if queue.qsize() + len(images) > MAX_QUEUED_IMAGES:
            raise HTTPException(503, "the queue is full", {"Retry-After": "1"})
        futures = [asyncio.get_running_loop().create_future() for _ in images]
        for job in zip(images, futures, strict=True):
            queue.put_nowait(job)
        return [
            x._asdict() | {"path": image.filename, "ood_score": x.ood_score, "needs_review": x.needs_review}
            for image, x in zip(images, await asyncio.gather(*futures), strict=True)
        ]

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    uvicorn.run(create_app(promea.load(options.run)), host=options.host, port=options.port)
