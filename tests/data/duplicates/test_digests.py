from promea.data.duplicates.digests import UNREADABLE_DIGEST, compute_file_digests


def test_digests_are_sha256_prefixes_or_unreadable(tmp_path, write_files):
    write_files(tmp_path, {"a": "abc", "b": "abc", "c": bytes(200_000), "d": bytes(199_999) + b"\1"})
    a, b, c, d, missing, directory = compute_file_digests(
        [str(tmp_path / name) for name in "abcde."]
    ).tolist()
    assert a == b == 0xBA7816BF8F01CFEA  # SHA-256's published value for "abc"
    assert c != d
    assert missing == directory == UNREADABLE_DIGEST
