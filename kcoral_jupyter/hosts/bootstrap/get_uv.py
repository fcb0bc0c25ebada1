"""Download uv from a package index. That needs neither pip nor venv, which many hosts lack."""

import hashlib
import html
import io
import platform
import re
import ssl
import sys
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit

from kcoral_jupyter.hosts.bootstrap.indexes import has_index, pages_of
from kcoral_jupyter.hosts.bootstrap.messages import HostError, without_credentials

_TIMEOUT = 15
_SYSTEM = "macosx" if sys.platform == "darwin" else "linux"
_WHEEL = re.compile(rf"/uv-(\d+)\.(\d+)\.(\d+)-[^/]*{_SYSTEM}[^/]*_{platform.machine()}\.whl")
NO_INDEX = (
    "If it has no route to PyPI, name a mirror with --index-url, or a folder of wheels there with "
    "--find-links. Its own pip.conf and https_proxy are used too."
)


def download_uv(path: Path, variables: "dict[str, str]") -> None:
    """Write the newest uv for this machine to `path`, from the first place that has one."""
    failures = []
    for page in pages_of("uv", variables):
        try:
            wheel = _newest_wheel(page, _opener(page, variables))
        except (OSError, ValueError, HTTPException) as error:
            failures.append(f"{page}: {getattr(error, 'reason', error)}")
            continue
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            (name,) = (each for each in archive.namelist() if each.endswith("/scripts/uv"))
            draft = path.with_suffix(".draft")
            draft.write_bytes(archive.read(name))
        draft.chmod(0o755)
        draft.rename(path)
        return
    listed = without_credentials("\n    ".join(["", *failures]))
    raise HostError(f"The host could not get uv from a package index:{listed}\n{NO_INDEX}")


def dead_extra_indexes(variables: "dict[str, str]") -> "list[str]":
    """The extra indexes that cannot be reached, or that answer with a server's error."""
    dead = []
    for url in variables.get("UV_EXTRA_INDEX_URL", "").split():
        if url.startswith("http") and has_index(variables):
            page = without_credentials(f"{url.rstrip('/')}/uv/")
            try:
                _opener(url, variables).open(page, timeout=_TIMEOUT).close()
            except (OSError, HTTPException) as error:
                has_answered = isinstance(error, HTTPError) and error.code < 500
                # uv may have a certificate that we lack.
                if not (has_answered or isinstance(getattr(error, "reason", error), ssl.SSLError)):
                    dead.append(url)
    return dead


def _newest_wheel(page: str, opener: urllib.request.OpenerDirector) -> bytes:
    found = []
    for link in _links(without_credentials(page), opener):
        match = _WHEEL.search(link)
        if match:  # The build for musl is static, so it runs on any Linux.
            found.append((list(map(int, match.groups())), "musllinux" in link, link))
    if not found:
        raise ValueError("it has no uv for this machine")
    url, _, digest = max(found)[-1].partition("#sha256=")
    wheel: bytes = opener.open(url, timeout=_TIMEOUT).read()
    if digest and hashlib.sha256(wheel).hexdigest() != digest:
        raise ValueError("its uv does not match the checksum that it lists")
    return wheel


def _links(page: str, opener: urllib.request.OpenerDirector) -> "list[str]":
    parts = urlsplit(page)
    if parts.scheme in ("", "file"):
        folder = Path(unquote(parts.path)).expanduser().absolute()
        return [each.as_uri() for each in folder.iterdir()]
    with opener.open(page, timeout=_TIMEOUT) as response:
        anchors = re.findall(r"<a\s[^>]*>", response.read().decode())
    links = (re.search(r"""href=["']([^"']+)""", a) for a in anchors if "data-yanked" not in a)
    return [urljoin(response.url, html.unescape(link.group(1))) for link in links if link]


def _opener(page: str, variables: "dict[str, str]") -> urllib.request.OpenerDirector:
    """What opens URLs with the user's certificates and proxy, and the password in `page`."""
    parts = urlsplit(page)
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if parts.username:
        site = without_credentials(f"{parts.scheme}://{parts.netloc}")
        user = unquote(parts.username)
        passwords.add_password(None, site, user, unquote(parts.password or ""), True)
    proxy = variables.get("ALL_PROXY")
    proxies = {"http": proxy, "https": proxy} if proxy else {}
    context = ssl.create_default_context(cafile=variables.get("SSL_CERT_FILE"))
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({**proxies, **urllib.request.getproxies()}),
        urllib.request.HTTPSHandler(context=context),
        urllib.request.HTTPBasicAuthHandler(passwords),
    )
