"""All that needs no server."""

import copy
import functools
import runpy
import subprocess
import sys

import numpy as np
import pytest

from kcoral_jupyter import Client, KCoralError, Program, Register, ReturnedFile, ReturnedFolder
from kcoral_jupyter.jobs.tensors import Tensor

LIMIT = 3


def test_importing_is_light():
    code = (
        "import sys, kcoral_jupyter\nassert not {'numpy', 'zmq'} & set(sys.modules)\n"
        "from kcoral_jupyter import Client, Program\n"
        "Program().upload(kind='tensor', value=bytes(4), dtype='int32', shape=[1])\n"
        "assert not {'torch', 'IPython', 'kcoral_server'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ids_are_optional():
    program = Program()
    program.upload(kind="bytes", value=b"", id="upload_1")
    module = program.upload(kind="module", source="")
    function = program.get_function(module={"$ref": module.id}, name="f")
    made = [module, function, program.run(fn=function)]
    assert made == [Register("upload_0"), Register("get_function_1"), Register("run_2")]
    assert [each["op"] for each in program.instructions][1:] == ["upload", "get_function", "run"]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("upload(kind='library', value='k.so')", TypeError, "bytes-like"),
        ("upload(kind='file', value=b'')", ValueError, "upload_file"),
        ("upload(kind='module', source=b'')", TypeError, "string"),
        ("upload(kind='module', source='', value=b'')", TypeError, "no `value`"),
        ("upload(kind='module', source='', id='m')", ValueError, "duplicate"),
        ("upload(kind='module', source='', id='')", ValueError, "non-empty"),
        ("upload(kind='bytes', value=3)", TypeError, "bytes-like"),
        ("upload(kind='tensor', value=[1])", TypeError, "list is not a tensor"),
        ("upload(kind='tensor', value=b'1')", TypeError, "dtype"),
        ("upload(kind='tensor', value=b'1', dtype='int32', shape=[1])", ValueError, "4 bytes"),
        ("upload(kind='tensor', value=b'1', dtype='int8', shape=[-1, -1])", ValueError, "shape"),
        ("upload(kind='tensor', value=np.ones(1), dtype='int64')", ValueError, "not match"),
        ("upload(kind='tensor', value=np.ones(1), shape=[2])", ValueError, "not match"),
        ("upload(kind='tensor', value=np.ones(1, complex))", ValueError, "complex128"),
        ("upload(kind='tensor', value=np.ma.ones(1))", TypeError, "mask"),
        ("upload_file(blob=b'', path='./a//b')", ValueError, "duplicate"),
        ("upload_file(blob=b'', path='a')", ValueError, "conflicting"),
        ("upload_file(blob=b'', path='a/b/c')", ValueError, "conflicting"),
        ("upload_file(blob=b'', path='/x')", ValueError, "relative"),
        ("upload_file(blob=b'', path='x/../y')", ValueError, r"'\.\.'"),
        ("upload_file(blob=b'', path='x' * 256)", ValueError, "too long"),
        ("get_function(module='m', name='f')", TypeError, "Register"),
        ("get_function(module=Register('z'), name='f')", ValueError, "unknown"),
        ("get_function(module=m, name='f', cpu_only=1)", TypeError, "bool"),
        ("run(fn='m')", TypeError, "Register"),
        ("return_(key='k', value=m)", ValueError, "duplicate"),
        ("return_folder(key='j', path='.')", ValueError, "must name"),
    ],
)
def test_a_bad_instruction_is_refused_and_leaves_no_trace(call, error, words):
    program = Program()
    module = program.upload(kind="module", source="", id="m")
    program.upload_file(blob=b"", path="a/b")
    program.return_(key="k", value=module)
    before = program.instructions
    with pytest.raises(error, match=words):
        eval(f"program.{call}", {"program": program, "m": module, "np": np, "Register": Register})
    assert program.instructions == before


@pytest.mark.parametrize(
    ("argument", "options", "error"),
    [
        (np.ones(2), {}, TypeError),
        ([Register("m")], {}, TypeError),
        (float("nan"), {}, ValueError),
        (Register("elsewhere"), {}, KCoralError),
        (1, {"gpu_count": 9}, ValueError),
        (1, {"gpu_count": True}, ValueError),
        (1, {"timeout_seconds": 0}, KCoralError),
        (1, {"output_limit_bytes": -1}, KCoralError),
    ],
)
def test_a_bad_request_is_refused_before_connecting(argument, options, error):
    program = Program()
    program.run(fn=program.upload(kind="module", source="", id="m"), args=[argument])
    with Client("local") as client:
        client.close()
        with pytest.raises(error) as caught:
            client.execute(program, **options)
    assert getattr(caught.value, "status_code", 400) == 400


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.arange(9.0)[::-2],
        np.array(1.5),
        np.float32(2),
        np.zeros((0, 3), bool),
    ],
)
def test_any_layout_keeps_its_values(array):
    back = Tensor.of(array).as_numpy()
    assert (back.shape, back.dtype.name) == (array.shape, array.dtype.name)
    assert np.array_equal(back, array)


def test_a_folder_with_a_link_is_refused_whole(tmp_path):
    (tmp_path / "a").write_text("")
    (tmp_path / "z").symlink_to("a")
    program = Program()
    with pytest.raises(ValueError, match="z is a symbolic link"):
        program.upload_folder(tmp_path, path="in")
    assert program.instructions == []


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "unlisted/x"])
def test_no_returned_path_leads_outside(path):
    with pytest.raises(ValueError, match="path"):
        ReturnedFolder({path: ReturnedFile(b"")})


def test_saving_replaces_nothing_unasked(tmp_path):
    target = ReturnedFile(b"old").save(tmp_path / "file")
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(FileExistsError):
        ReturnedFile(b"new").save(target)
    with pytest.raises(ValueError, match="regular file"):
        ReturnedFile(b"new").save(tmp_path / "link", overwrite=True)
    with pytest.raises(FileExistsError):
        ReturnedFolder({}).save(tmp_path)
    assert target.read_bytes() == b"old"
    assert ReturnedFile(b"new").save(target, overwrite=True).read_bytes() == b"new"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "link"]


def test_a_remote_function_must_stand_alone(tmp_path):
    def captures():
        return tmp_path

    def reads_globals():
        return [np.ones(LIMIT) for _ in range(2)]

    def top():
        return LIMIT

    def declares():
        global LIMIT
        LIMIT = 4

    def generates():
        yield

    @functools.wraps(reads_globals)
    def wrapped():
        pass

    decorate = Client("local").function()
    for function, error, words in [
        (captures, ValueError, "capture `tmp_path`"),
        (reads_globals, ValueError, "`LIMIT` and `np`"),
        (top, ValueError, "`LIMIT`"),
        (declares, ValueError, "`LIMIT`"),
        (generates, TypeError, "generator"),
        (wrapped, ValueError, "decorators"),
        (lambda: 1, ValueError, "lambda"),
    ]:
        with pytest.raises(error, match=words):
            decorate(function)


@pytest.mark.parametrize("argument", [(1, 2), {1: 2}, [b"nested"], {"x": np.ones(1)}, {1}])
def test_an_argument_that_json_would_change_is_refused(argument):
    @Client("local").function()
    def same(value):
        return value

    assert same(argument) is argument
    with pytest.raises(TypeError):
        same.build_program(argument)


def test_arguments_are_copied_when_they_are_added():
    program, config = Program(), {"sizes": []}
    function = program.upload(kind="module", source="")
    for size in (1, 2):
        config["sizes"].append(size)
        program.run(fn=function, args=[config])
    given = [each["args"] for each in program.instructions[1:]]
    assert given == [[{"sizes": [1]}], [{"sizes": [1, 2]}]]


def test_another_programs_register_is_refused():
    programs = Program(), Program()
    old, new = (each.upload(kind="module", source="") for each in programs)
    for use in (
        lambda program: program.run(fn=new, args=[old]),
        lambda program: program.run(fn=old),
        lambda program: program.get_function(module=old, name="f"),
        lambda program: program.return_(key="x", value=old),
        lambda program: program.return_file(key="x", path=old),
    ):
        with pytest.raises(ValueError, match="another program's"):
            use(programs[1])
    assert copy.deepcopy(programs[0]).run(fn=old) == Register("run_1")


def test_a_function_whose_file_was_edited_is_refused(tmp_path):
    path, decorate = tmp_path / "edited.py", Client("local").function()
    text = "import os\ndef f():\n    import os\n    return os.getpid() + 1\n"
    path.write_text(text)
    function = runpy.run_path(str(path))["f"]
    path.write_text("def g():\n    return 2\n" + text)
    assert "+ 1" in decorate(function).build_program().instructions[0]["source"]
    for edited in (text.replace("+", "-"), text.replace("+ 1", "+ 1.0"), text + "("):
        path.write_text(edited)
        with pytest.raises(ValueError, match="has been edited"):
            decorate(function)
