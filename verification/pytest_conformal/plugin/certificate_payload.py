"""The string that carries a certificate on a test report, which pytest may serialize."""

import os

import pytest

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.codec import decode_message, encode_message

_LOCAL_CERTIFICATES_KEY = pytest.StashKey[dict[str, Certificate]]()
_COLLECTION_PID = os.getpid()  # a plugin may run each test in a forked child


def encode_certificate(certificate: Certificate, config: pytest.Config) -> str:
    """Within one process, return only a key, since the arrays of a large field are slow to copy."""
    if hasattr(config, "workerinput") or os.getpid() != _COLLECTION_PID:
        return encode_message(certificate)
    certificates = config.stash.setdefault(_LOCAL_CERTIFICATES_KEY, {})
    certificates[key := f"certificate-{len(certificates)}"] = certificate
    return key


def decode_certificate(payload: str, config: pytest.Config) -> Certificate:
    certificates = config.stash.get(_LOCAL_CERTIFICATES_KEY, {})
    return (
        certificates[payload] if payload in certificates else decode_message(payload, Certificate)
    )
