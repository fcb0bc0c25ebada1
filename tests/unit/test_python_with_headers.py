"""Which Python a private environment gets."""

import pytest

from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv

# A mock uv. The Python that it makes names its folder of headers, which is how it was chosen.
UV = """#!/bin/sh
case "$*" in
    *--version) exit;;
    *only-managed*) kind=managed; [ -d {root}/managed ] || exit 1;;
    */conda/*) kind=conda;;
    *) kind=system;;
esac
for path; do :; done
mkdir -p $path/bin
echo "#!/bin/sh\necho {root}/$kind" >$path/bin/python
chmod +x $path/bin/python
"""


@pytest.mark.parametrize(
    ("with_headers", "expected"),
    [
        (["system", "conda", "managed"], "system"),
        (["conda", "managed"], "conda"),
        (["managed"], "managed"),
        ([], "system"),
    ],
)
def test_one_with_headers_is_preferred(tmp_path, monkeypatch, with_headers, expected):
    for name in ("conda", *with_headers):
        (tmp_path / name).mkdir(exist_ok=True)
    for name in with_headers:
        (tmp_path / name / "Python.h").touch()
    (tmp_path / "conda" / "python3.99").touch(0o755)
    (tmp_path / "uv").touch(0o755)
    (tmp_path / "uv").write_text(UV.format(root=tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/conda:/usr/bin:/bin")
    env = PrivateEnv(tmp_path / "envs" / "laptop", [], lambda line: None)
    env.create("3.99")
    assert (env.path / "bin" / "python").read_text().endswith(f"/{expected}\n")
