import os

import trustme
from cryptography.hazmat.primitives import serialization

from oncontour_core.errors import ConfigurationError
from oncontour_service.settings import Tls
from oncontour_service.tls import create_server_context
from tests.support.errors import raises_code


def test_encrypted_key_is_an_error_and_does_not_prompt_for_a_passphrase(tmp_path, capfd):
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate := tmp_path / "certificate.pem")
    (key := tmp_path / "key.pem").write_bytes(
        serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(os.urandom(8).hex().encode()),
        )
    )
    with raises_code(
        "invalid_tls_files", ConfigurationError, match=r"http\.tls: .* unencrypted key"
    ):
        create_server_context(Tls(certificate=certificate, key=key), "http.tls")
    assert "pass phrase" not in capfd.readouterr().err
