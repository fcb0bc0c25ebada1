import os

import pytest

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import Reader, cut, framed
from kcoral_server.ray import folders
from kcoral_server.ray.messages import FolderEntry


def test_a_folder_replaces_another_only_when_it_is_whole(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    (source / "a/empty").mkdir(parents=True)
    (source / "a/large").write_bytes(content := os.urandom(3_500_000))
    (source / "a/large").chmod(0o4500)
    os.utime(source / "a/large", ns=(7, 7))
    (source / os.fsdecode(b"\xff")).touch()
    (source / "link").symlink_to(tmp_path)
    os.mkfifo(source / "pipe")
    (target / "old").mkdir(parents=True)

    def chunks():
        for chunk in cut(folders.pack(bytes(source), b"*")):
            assert os.listdir(target) == ["old"]
            yield chunk

    folders.unpack(Reader(chunks()), target)
    assert sorted(os.listdir(os.fsencode(target))) == [b"a", b"link", b"\xff"]
    assert (target / "a/large").read_bytes() == content and (target / "a/empty").is_dir()
    status = (target / "a/large").stat()
    assert (status.st_mode & 0o7777, status.st_mtime_ns) == (0o500, 7)
    assert (target / "link").readlink() == tmp_path
    assert sorted(os.listdir(tmp_path)) == ["source", "target"]


@pytest.mark.parametrize(
    "kind, path",
    [
        ("file", "../outside/new"),
        ("file", "{}/new"),
        ("file", "folder/new"),
        ("folder", ".."),
        ("file", "file"),
    ],
)
def test_nothing_is_written_outside(tmp_path, kind, path):
    (outside := tmp_path / "outside").mkdir()
    links = [
        FolderEntry("link", b"folder", bytes(outside)),
        FolderEntry("link", b"file", bytes(outside / "new")),
    ]
    item = FolderEntry(kind, path.format(outside).encode())
    with pytest.raises((ProtocolError, FileExistsError)):
        folders.unpack(Reader(map(framed, [*links, item])), tmp_path / "target")
    assert not os.listdir(outside) and not (tmp_path / "target").exists()


def test_a_file_that_shrinks_as_it_is_read_fails_the_copy(tmp_path):
    (tmp_path / "file").write_text("content")
    pieces = folders.pack(bytes(tmp_path), b"*")
    next(pieces)
    os.truncate(tmp_path / "file", 3)
    with pytest.raises(ProtocolError):
        list(pieces)
