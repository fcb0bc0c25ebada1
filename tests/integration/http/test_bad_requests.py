"""Requests that are malformed or too large get stock's statuses, and harm nothing."""

import copy
import json
import socket
import uuid

import httpx
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kcoral_server.http.program import StockProgram
from tests.support.http import calling, digest, parts, problem
from tests.support.notebook import PATIENCE
from tests.support.server import eventually

FOUR = b"four"
ABSENT = digest(b"never sent")
# It lacks a blob, so that whatever stays valid is a miss, and nothing runs.
VALID = {
    "instructions": [
        {"op": "upload", "id": "m", "kind": "module", "source": "f = print"},
        {"op": "upload", "id": "t", "kind": "tensor", "blob": digest(FOUR), "dtype": "int16",
         "shape": [2]},
        {"op": "upload", "id": "p", "kind": "file", "blob": ABSENT, "path": "a/b"},
        {"op": "upload", "id": "q", "kind": "file", "blob": ABSENT, "path": "c"},
        {"op": "get_function", "id": "f", "module": {"$ref": "m"}, "name": "f", "cpu_only": True},
        {"op": "run", "id": "v", "fn": {"$ref": "f"}, "args": [{"$ref": "t"}, 1]},
        {"op": "return", "key": "v", "value": {"$ref": "v"}},
        {"op": "return", "key": "p", "kind": "file", "path": {"$ref": "p"}},
    ],
    "options": {"timeout_seconds": 1e6, "output_limit_bytes": 1 << 40},
}  # fmt: skip
BODY = httpx.Request(
    "POST",
    "/",
    files=parts(VALID, FOUR),
    headers=(MULTIPART := {"Content-Type": "multipart/form-data; boundary=edge"}),
).read()


def changed(place, value):
    program = node = copy.deepcopy(VALID)
    for step in place[:-1]:
        node = node[step]
    node[place[-1]] = value
    return program


def places(node, above=()):
    if isinstance(node, dict | list):
        for step in node if isinstance(node, dict) else range(len(node)):
            yield (*above, step)
            yield from places(node[step], (*above, step))


def assert_refused(response, words):
    status, kind, message = problem(response)
    assert (status, kind) == (400, "parse") and words in message, message


def post_raw(http, body, headers=MULTIPART):
    return http.client.post("/execute", content=body, headers=headers)


def test_the_unchanged_request_is_a_miss(http):
    id = str(uuid.uuid4())
    answer = post_raw(http, BODY, MULTIPART | {"X-Request-ID": id})
    assert answer.json() == {"status": "CACHE_MISS", "request_id": id, "missing_blobs": [ABSENT]}
    replaced = post_raw(http, BODY, MULTIPART | {"X-Request-ID": id.upper()})
    assert str(uuid.UUID(replaced.headers["x-request-id"])) != id


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (["instructions"], [], "length >= 1"),
        (["extra"], 1, "unknown field `extra`"),
        (["options", "timeout_seconds"], 0, "timeout_seconds"),
        (["options", "timeout_seconds"], float("nan"), "non-finite"),
        (["options", "output_limit_bytes"], True, "output_limit_bytes"),
        (["options", "gpu_count"], 9, "gpu_count"),
        ([0, "op"], "jump", "unknown op 'jump'"),
        ([0, "kind"], "wheel", "'wheel' is unsupported"),
        ([0, "blob"], ABSENT, "Instruction 0 is not valid. Object contains unknown field `blob`"),
        ([1, "id"], "m", "duplicate instruction id"),
        ([1, "dtype"], "complex64", "'complex64' is unsupported"),
        ([1, "shape"], [3], "expects 6 bytes"),
        ([1, "shape"], [2**62] * 1000, "too large"),
        ([1, "blob"], ABSENT, "unreferenced"),
        ([2, "blob"], "../" + ABSENT[3:], "SHA-256"),
        ([2, "path"], "../a", "'..'"),
        ([3, "path"], "./a//b", "duplicate path"),
        ([3, "path"], "a", "both a file and a folder"),
        ([3, "path"], "a/b/c", "both a file and a folder"),
        ([5, "args"], [{"$ref": "v"}], "unknown handle"),
        ([7, "key"], "v", "duplicate return key"),
        ([7, "path"], "/etc", "relative"),
    ],
)
def test_a_program_that_is_not_valid(http, place, value, words):
    place = ["instructions", *place] if isinstance(place[0], int) else place
    assert_refused(http.post(changed(place, value), FOUR), words)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"op": "run"', b'"op": "run", "op": "run"', "duplicate key 'op'"),
        (b"1000000.0", b"1e999", "non-finite"),
        (b"1000000.0", b"[" * 100_000, "nested too deeply"),
        (b"print", b"\xff", "JSON is malformed"),
        (b"\r\nfour", b"\r\nfive", "mismatch"),
        (b'name="program"', b'name="other"', "unsupported"),
        (b'name="program"', b'title="program"', "with a name"),
        (b"blob:", b"blob:../", "malformed"),
        (f"blob:{digest(FOUR)}".encode(), b"program", "duplicate"),
        (b"application/json", b"multipart/mixed; boundary=in", "application/json"),
        (b"stream\r\n", b"stream\r\nContent-Transfer-Encoding: base64\r\n", "transfer encoding"),
        (b"--edge--\r\n", b"", "ends before"),
        (BODY[: BODY.index(b"\r\n--edge") + 2], b"", "no part named 'program'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_valid(http, old, new, words):
    assert_refused(post_raw(http, BODY.replace(old, new)), words)


def test_another_content_type(http):
    assert_refused(http.client.post("/execute", json=VALID), "multipart/form-data")


_words = st.sampled_from(["m", "t", "$ref", "op", "kind", "file", "run", "..", "\ud800", ABSENT])
_text = _words | st.text(max_size=5)
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | _text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged_requests(draw):
    """A valid request with one value of its program replaced, or one stretch of its bytes."""
    content_type = MULTIPART["Content-Type"].encode()
    if draw(st.booleans()):
        program = changed(draw(st.sampled_from(list(places(VALID)))), draw(_json))
        return content_type, BODY.replace(json.dumps(VALID).encode(), json.dumps(program).encode())
    whole = b"%s\0%s" % (content_type, BODY)
    start = draw(st.integers(0, len(whole)))
    end = start + draw(st.sampled_from([0, 1, 2, 10, 100, len(whole)]))
    inserted = draw(st.binary(max_size=4) | st.sampled_from([b"\r\n", b"\r\n--edge", b'"', b";"]))
    content_type, _, body = (whole[:start] + inserted + whole[end:]).partition(b"\0")
    return bytes(byte for byte in content_type if byte > 31 and byte != 127).strip(), body


@seed(1)
@settings(max_examples=1000, deadline=None, database=None)
@given(damaged_requests())
def test_any_damage_is_a_400_or_leaves_a_valid_request(http, request_):
    content_type, body = request_
    response = post_raw(http, body, {"Content-Type": content_type})
    if response.status_code == 200:
        assert response.json()["status"] == "CACHE_MISS"
    else:
        assert_refused(response, "")


def test_a_large_request_is_refused_before_its_body(http):
    head = f"POST /execute HTTP/1.1\r\nHost: x\r\nContent-Length: {(256 << 20) + 1}\r\n"
    for key, status in ((http.key, b"413"), ("wrong", b"401")):
        with socket.create_connection(("127.0.0.1", http.port), PATIENCE) as connection:
            connection.sendall(f"{head}Authorization: Bearer {key}\r\n\r\n".encode())
            assert connection.makefile("rb").readline().split()[1] == status


def test_a_request_of_no_stated_size_is_cut_off(http, http_server):
    def pieces():
        yield BODY[: BODY.rindex(FOUR)]
        yield from [bytes(1 << 20)] * 257

    assert problem(post_raw(http, pieces()))[:2] == (413, "request_too_large")
    eventually(lambda: not any((http_server.home / "cache/http/requests").iterdir()))


def test_a_large_program_is_refused_before_the_rest_of_it(http):
    head = (
        f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {http.key}\r\n"
        f"Content-Length: {18 << 20}\r\nContent-Type: {MULTIPART['Content-Type']}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", http.port), PATIENCE) as connection:
        connection.sendall(head.encode() + BODY[: BODY.index(b"{")] + b"[" * ((2 << 20) + 1))
        assert connection.makefile("rb").readline().split()[1] == b"413"
    status, kind, message = problem(http.post(b"[" * (18 << 20)))
    assert (status, kind) == (413, "request_too_large") and "JSON is over the limit of 2" in message


def test_a_program_has_room_for_ten_thousand_files(http):
    upload = {"op": "upload", "kind": "file", "blob": ABSENT}
    files = [upload | {"id": f"r{n}", "path": f"data/train/images/{n}.png"} for n in range(10_000)]
    assert http.post({"instructions": files}).json()["missing_blobs"] == [ABSENT]


def test_the_headers_of_parts_are_limited_too(http):
    padded = [
        (f"blob:{digest(blob)}", (None, blob, "application/octet-stream", {"X": "x" * 4000}))
        for blob in (b"%d" % number for number in range(600))
    ]
    status, _, message = problem(http.client.post("/execute", files=parts(VALID) + padded))
    assert status == 413 and "headers" in message


def test_a_waiting_program_holds_its_arguments_only_as_text():
    program = StockProgram(json.dumps(VALID).encode())
    assert json.loads(program.text)[5]["args"] and not program.instructions[5]["args"]


def test_an_answer_that_is_too_large(http):
    assert problem(http.post(calling("return bytes(257 << 20)")))[:2] == (500, "response_too_large")
    program = calling(
        "import os\nos.mkdir('d')\nopen('d/a', 'w')\nopen('d/b', 'w').truncate(257 << 20)"
    )
    program["instructions"].append({"op": "return", "key": "d", "kind": "folder", "path": "d"})
    answer = http.post(program).json()
    assert answer["results"] == {"value": {"type": "null"}}
    assert (answer["error"]["kind"], answer["error"]["instruction_index"]) == ("serialization", 4)


def test_output_is_capped_whatever_is_asked(http):
    answer = http.post(calling("print('x' * (17 << 20))", output_limit_bytes=1 << 30)).json()
    assert (len(answer["stdout"]), answer["stdout_truncated"]) == (16 << 20, True)


def test_a_blob_that_is_used_twice_goes_to_the_worker_once():
    assert StockProgram(json.dumps(VALID).encode()).blobs == {digest(FOUR): 0, ABSENT: 1}
