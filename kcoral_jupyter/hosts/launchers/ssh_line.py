"""Tell a user who has pasted a provider's `ssh` command what to write in its place."""

import contextlib
import getopt
import re
import shlex

from kcoral_jupyter.errors import UsageError

# As in ssh's own manual. A colon follows each option that takes a value.
_OPTIONS = "46AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
_CONFIG_NAMES = {"-i": "IdentityFile", "-J": "ProxyJump"}
# A password or a token does not match, and so is never repeated in the error.
_DESTINATION = re.compile(
    r"(?!.*kcoral1_)(?:ssh://)?(?:([\w.@\\-]+)@)?([\w.-]+|\[?[\da-f]*:[\da-f:.]+\]?)(?::(\d+))?",
    re.IGNORECASE,
)


def refuse(line: str) -> None:
    """Raise if `line` is an ssh command, or a host with ssh's options. `--flags` are skipped."""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words = shlex.split(line.replace("\\", "/"), comments=True)  # ssh takes `/` on Windows too.
    ours = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
    is_command = words[:1] == ["ssh"]
    try:
        options, places = getopt.gnu_getopt(words[is_command:ours], _OPTIONS)
    except getopt.GetoptError:
        return
    found = _DESTINATION.fullmatch(places[0]) if places else None
    if not found or not (is_command or options) or "kcoral1_" in line.lower():
        return
    given = dict(options)
    user = found[1] or given.get("-l")
    host = found[2].strip("[]")
    port = given.get("-p") or found[3]
    url = f"[{host}]" if ":" in host else host
    if user:
        url = f"{user}@{url}"
    if port:
        url = f"{url}:{port}"
    text = f"A URL goes here, and not ssh's own command or options. Write:\n    ssh://{url}"
    settings = [setting for pair in options if (setting := _setting(*pair))]
    if settings:
        lines = "\n        ".join([f"Host {host}", *settings])
        text += f"\nFirst put these lines at the top of ~/.ssh/config:\n    {lines}"
    raise UsageError(text)


def _setting(option: str, value: str) -> str:
    """The line of ssh's config that stands for an option, or "" if we have no use for it."""
    if option == "-o":
        return " ".join(re.split(r"[= ]", value, maxsplit=1))
    if option not in _CONFIG_NAMES:
        return ""
    if " " in value:
        value = f'"{value}"'
    return f"{_CONFIG_NAMES[option]} {value}"
