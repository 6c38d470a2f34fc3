import os
import pwd
import tempfile

import pytest

from promea.utils.storage import get_cache_root


def test_cache_root_falls_back_to_private_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert str(get_cache_root()) == os.environ["PROMEA_CACHE"]
    monkeypatch.delenv("PROMEA_CACHE")
    assert get_cache_root().parent == tmp_path
    get_cache_root().chmod(0o777)
    with pytest.raises(PermissionError, match="not private"):
        get_cache_root()
