import pytest

from kcoral_jupyter.files import private_names

CREDENTIALS = """
    id_rsa keys/ID_ED25519 server.pem tls.key credentials.json kaggle.json prod.env .env .env.local
    client_secret_12.json my-service-account.json secrets.yaml .netrc hf_token.txt openai_api_key
    prod.env.bak .env~ .env-prod secrets/db.txt terraform.tfstate
"""
DATA = """
    id_rsa.pub tokenizer.json special_tokens_map.json tokens.txt vocab.txt env.py credentials.py
    secrets.py environment.yml keys.csv model.keras .zarray pad_token.json secrets/load.py
"""


@pytest.mark.parametrize("path", CREDENTIALS.split() + DATA.split())
def test_credentials_by_name(path):
    assert private_names.is_credential_file(path) == (path in CREDENTIALS.split())


@pytest.mark.parametrize(
    ("content", "is_key"),
    [
        (b"-----BEGIN OPENSSH PRIVATE KEY-----\r\nmadeUpLetters0", True),
        (rb'{"private_key": "-----BEGIN PRIVATE KEY-----\nmadeUpLetters0"}', True),
        (b'if "PRIVATE KEY-----" in text:', False),
    ],
)
def test_keys_by_content(content, is_key):
    assert private_names.has_private_key(content) == is_key


def test_hidden_is_not_tooling():
    assert all(map(private_names.is_tooling, ["a/.git/hooks/x", ".envrc", "a/.vscode", "a/.b.swp"]))
    assert not any(map(private_names.is_tooling, ["run/.hydra/c.yaml", "z/.zarray", "a/.done"]))
