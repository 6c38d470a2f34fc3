import selectors
import socket

from huggingface_hub import constants

from promea.runtime.pretrained import load_with_cache


def test_download_works_with_an_effectively_infinite_timeout(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)

    def download(local_files_only):
        if local_files_only:
            raise FileNotFoundError
        reader, writer = socket.socketpair()
        with reader, writer, selectors.DefaultSelector() as selector:
            selector.register(writer, selectors.EVENT_WRITE)
            return len(selector.select(constants.HF_HUB_ETAG_TIMEOUT))

    assert load_with_cache(download, "a model", "--weights") == 1
