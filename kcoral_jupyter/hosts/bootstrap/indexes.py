"""Where packages come from. uv does not read pip's settings, so they are translated for it."""

import configparser
import os
import re

PYPI = "https://pypi.org/simple"
# Each of pip's settings, the variable that uv takes it from, and what separates its values there.
_SETTINGS = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "proxy": ("ALL_PROXY", " "),
    "no-index": ("UV_NO_INDEX", " "),
}


def normalized(name: str) -> str:
    """A package's name, as indexes compare it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def uv_variables(options: "list[tuple[str, str]]") -> "dict[str, str]":
    """The environment in which to run uv. It holds the settings, which may have passwords in them.

    `options` are the notebook's, by pip's names. They come first, then uv's variables, then pip's.
    """
    variables = {"UV_SYSTEM_CERTS": "1", **os.environ}
    for name, value in _pip_settings().items():
        variable, separator = _SETTINGS[name]
        variables.setdefault(variable, separator.join(value.split()))
    for name, value in options:
        variable, separator = _SETTINGS[name]
        if name == "index-url":
            variables["UV_DEFAULT_INDEX"] = variables[variable] = value
        else:
            variables[variable] = separator.join(filter(None, [value, variables.get(variable)]))
    if variables.get("UV_EXTRA_INDEX_URL"):  # As pip does, look in all of them.
        variables.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
    return variables


def has_index(variables: "dict[str, str]") -> bool:
    """Whether any index may be used, and not only the places of `find-links`."""
    return variables.get("UV_NO_INDEX", "").lower() not in ("1", "true", "yes", "on")


def pages_of(project: str, variables: "dict[str, str]") -> "list[str]":
    """The URLs and folders that may list a project's files, the most specific first."""
    pages = list(filter(None, variables.get("UV_FIND_LINKS", "").split(",")))
    if has_index(variables):
        extras = f"{variables.get('UV_INDEX', '')} {variables.get('UV_EXTRA_INDEX_URL', '')}"
        main = variables.get("UV_DEFAULT_INDEX") or variables.get("UV_INDEX_URL") or PYPI
        pages += [f"{index.rstrip('/')}/{project}/" for index in [*extras.split(), main]]
    return pages


def _pip_settings() -> "dict[str, str]":
    config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf"]
    files += [f"{config_home}/pip/pip.conf", os.environ.get("PIP_CONFIG_FILE", "")]
    config = configparser.RawConfigParser(strict=False)
    if files[-1] != os.devnull:
        config.read(map(os.path.expanduser, files), encoding="utf-8-sig")
    found = {}
    for section in filter(config.has_section, ("global", "install")):
        found.update({name.replace("_", "-"): value for name, value in config.items(section)})
    for name in _SETTINGS:
        found[name] = os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or found.get(name, "")
    return {name: found[name] for name in _SETTINGS if found[name]}
