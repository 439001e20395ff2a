"""The file of keys, as people write it and replace it."""

import json
import os

import pytest

from weir.shim.api import Refusal
from weir.shim.keys import KeyRing
from weir_protocol.errors import WeirError
from weir_protocol.keys import Key

SECRET = "sk-secret-41d7"
ENTRY = {"name": "Équipe R&D", "key": SECRET, "weight": 2, "max_requests": 8, "tokens_per_minute": 90_000}
TEAM = Key("Équipe R&D", 2, 8, 90_000)
TEXT = json.dumps([ENTRY], ensure_ascii=False, indent=2)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "keys.json").write_text(TEXT)
    return path


def key_of(ring, secret):
    try:
        return ring.check({"x-api-key": secret})[1]
    except Refusal:
        return None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_like_any_other(file, encoding):
    file.write_text(TEXT.replace(SECRET, f" {SECRET} ").replace("8,", '"8",'), encoding, newline="\r\n")
    assert key_of(KeyRing(file=str(file)), SECRET) == TEAM


def test_keys_from_flags_get_names_and_the_file_may_give_them_better_ones(file):
    ring = KeyRing(["one", SECRET, "three"], str(file))
    assert [key_of(ring, each) for each in ("one", SECRET, "three", "")] == [
        Key("key-1"),
        TEAM,
        Key("key-3"),
        None,
    ]


def test_two_keys_may_share_a_name_while_one_replaces_the_other(file):
    file.write_text(json.dumps([ENTRY, ENTRY | {"key": "new"}]))
    ring = KeyRing(file=str(file))
    assert key_of(ring, SECRET) == key_of(ring, "new") == TEAM


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({SECRET: "team"}, "Expected `array`"),
        ([SECRET], "Expected `object`"),
        ([{SECRET: "team"}], "a field that is none of name, weight"),
        ([ENTRY | {"tokens_per_min": 5}], "a field that is none of"),
        ([{"name": "team"}], "missing required field `key`"),
        ([{"key": SECRET}], "needs a `name`"),
        ([ENTRY | {"name": SECRET}], "needs a `name`"),
        ([ENTRY | {"name": "two\nlines"}], "printable"),
        ([ENTRY | {"key": " "}], "printable ASCII"),
        ([ENTRY | {"key": f"{SECRET}é"}], "printable ASCII"),
        ([ENTRY | {"weight": 0}], "weight"),
        ([ENTRY | {"weight": float("nan")}], "weight"),
        ([ENTRY | {"max_requests": SECRET}], "max_requests"),
        ([ENTRY, ENTRY | {"name": "other"}], r"keys\[1\]: has the same key"),
        ([ENTRY, ENTRY | {"key": "new", "weight": 3}], r"keys\[1\]: shares its name"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_keys(file, entries, cause):
    file.write_text(json.dumps(entries))
    with pytest.raises(WeirError, match=cause) as caught:
        KeyRing(file=str(file))
    assert SECRET not in str(caught.value)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(WeirError, match="regular file"):
        KeyRing(file=str(tmp_path / "pipe"))


def test_a_file_that_is_cut_off_anywhere_or_gone_keeps_the_last_good_keys(file, caplog):
    ring, new = KeyRing(file=str(file)), TEXT.replace(SECRET, "sk-new-0c3f").encode()
    for length in [*range(len(new)), None]:
        file.unlink() if length is None else file.write_bytes(new[:length])
        assert [key_of(ring, each) for each in (SECRET, "sk-new-0c3f", "")] == [TEAM, None, None]
    assert "not valid JSON" in caplog.text
    assert caplog.text.count("cannot be read") == 1
    assert "sk-" not in caplog.text
    file.write_bytes(new)
    assert [key_of(ring, each) for each in (SECRET, "sk-new-0c3f")] == [None, TEAM]


def test_a_file_with_no_keys_lets_nobody_in(file):
    ring = KeyRing(file=str(file))
    file.write_text("[]")
    assert [key_of(ring, SECRET), key_of(ring, "")] == [None, None]


def test_a_swap_of_links_as_in_a_kubernetes_secret_is_seen_at_once(tmp_path):
    def publish(secret):
        (tmp_path / secret).mkdir()
        (tmp_path / secret / "keys.json").write_text(TEXT.replace(SECRET, secret))
        os.utime(tmp_path / secret / "keys.json", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(secret)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("old")
    (tmp_path / "keys.json").symlink_to("..data/keys.json")
    ring = KeyRing(file=str(tmp_path / "keys.json"))
    assert key_of(ring, "old") == TEAM
    publish("new")
    assert [key_of(ring, "old"), key_of(ring, "new")] == [None, TEAM]
