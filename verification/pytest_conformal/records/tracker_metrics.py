"""The content of `metrics.json`: one flat mapping that MLflow and DVC accept."""

import hashlib
import json
import re

from pytest_conformal.records.results import GateSession

_MAX_NAME_LENGTH = 250  # MLflow's limit
_DIGEST_LENGTH = 8
# MLflow stores a metric under its name as a path, so it also refuses `//`, `/./` and `/../`.
_INVALID_PART = re.compile(r"[^\w./ -]|(?<![^/])\.+|(?<![^/])/|/\Z")


def serialize_metrics(session: GateSession) -> str:
    """Return the metrics of every certificate, with keys of the form `<spec>/<key>`."""
    metrics = {}
    for certificate in session.certificates:
        values = certificate.metrics
        if not session.get_serialized_record(certificate):  # such as after a failed gate test
            values["certified"] = 0.0
        for key, value in values.items():
            metrics[format_metric_name(f"{certificate.name}/{key}")] = value
    return json.dumps(metrics, indent=1) + "\n"


def format_metric_name(name: str) -> str:
    """Return `name` if it is valid. Otherwise a digest keeps the sanitized names distinct."""
    sanitized = _INVALID_PART.sub("_", name)
    if sanitized == name and len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return f"{sanitized[: _MAX_NAME_LENGTH - _DIGEST_LENGTH - 1]}_{digest}"
