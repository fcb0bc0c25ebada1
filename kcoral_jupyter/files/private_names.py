"""The names that never travel by themselves. `docs/files.md` lists them for users."""

import fnmatch
import re

_VERSION_CONTROL = ".git .hg .svn .jj .bzr .dvc"
_ENVIRONMENTS_AND_CACHES = """
    .venv .conda .pixi .tox .nox .direnv .cache .ipynb_checkpoints .mypy_cache .pytest_cache
    .ruff_cache .DS_Store ._* .*.sw? .nfs0*
"""
# An editor, a shell or git would run these, so a remote cell must not put one on the laptop.
_RUN_UNASKED = """
    .envrc .vscode .idea .devcontainer .githooks .husky .pre-commit-config.yaml .kcoralignore
"""
_CREDENTIAL_FOLDERS = ".ssh .gnupg .aws .azure .kube .docker .kaggle .config .secrets"
_CREDENTIAL_FILES = """
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx
    *.env .env[-_.]* *.tfstate .s3cfg .boto
    .netrc _netrc .pypirc .npmrc .pgpass .htpasswd .git-credentials
    credentials *credentials*.json credentials.* secret.* secrets.* client_secret*.json
    *service?account*.json kaggle.json kubeconfig rclone.conf token token.json token.txt
    *_token *_token.txt *api?key *api?key.txt *api?keys.json
"""
_COPY_MARK = re.compile(r" \(\d+\)| copy( \d+)?|(\.(bak|backup|old|orig|save)|~)$", re.IGNORECASE)
_SOURCE = (".py", ".pub", ".md")
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/:-]{8}")
LARGEST_KEY_FILE = 16 << 10


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())), re.IGNORECASE)


_TOOLING = _any_of(f"{_VERSION_CONTROL} {_ENVIRONMENTS_AND_CACHES} {_RUN_UNASKED}")
_CREDENTIAL_FOLDER = _any_of(_CREDENTIAL_FOLDERS)
_CREDENTIAL_FILE = _any_of(_CREDENTIAL_FILES)


def is_tooling(path: str) -> bool:
    """Whether a path is, or is in, something that belongs to one machine's tools."""
    return any(map(_TOOLING.match, _hidden_names(path)))


def is_in_credential_folder(path: str) -> bool:
    return any(map(_CREDENTIAL_FOLDER.match, _hidden_names(path)))


def is_credential_file(path: str) -> bool:
    """Whether a file's name is one that keys, tokens or passwords are usually kept under."""
    *above, name = path.split("/")
    name = _COPY_MARK.sub("", name)
    is_among_secrets = not {"secrets", "credentials"}.isdisjoint(above)
    return not name.endswith(_SOURCE) and (is_among_secrets or bool(_CREDENTIAL_FILE.match(name)))


def has_private_key(content: bytes) -> bool:
    """Whether a file holds a key in PEM form, as a cloud's service account does under any name."""
    return b"PRIVATE KEY" in content and bool(_PRIVATE_KEY.search(content))


def _hidden_names(path: str) -> list[str]:
    if "/." not in f"/{path}":
        return []
    return [name for name in path.split("/") if name.startswith(".")]
