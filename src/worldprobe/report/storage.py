"""The JSON form of a report, and atomic writing."""

import dataclasses
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core.errors import InputError
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.diagnosis.examination import Diagnosis
from worldprobe.results.findings import Finding, Improvement
from worldprobe.results.sections import Claim

FORMAT = 2
EARLIER = "earlier-"
_SIGNATURES = {
    ".json": re.compile(rb'\W*format"\s*:\s*\d+\s*,\s*"valid"'),
    ".html": re.compile(rb"\s*<!doctype html>.*Content-Security-Policy.*<title>worldprobe: ", re.DOTALL),
}
"""How our files begin, in every format. That still shows in one that is cut short."""
_OPENING_BYTES = 1024
LISTS = {
    "notes": Verdict.ESTABLISHED,
    "ruled_out": Verdict.RULED_OUT,
    "inconclusive": Verdict.INCONCLUSIVE,
    "not_tested": Verdict.NOT_TESTED,
}


def plain_data(value: Any) -> Any:
    """`value` as strict JSON data: a number that is not finite becomes null."""
    if isinstance(value, Finding):
        return plain_data(value.claim) | plain_data({k: v for k, v in vars(value).items() if k != "claim"})
    if isinstance(value, Improvement):
        words = {"component": value.component, "summary": value.repair.description, "unit": value.unit}
        return words | plain_data(value.gain) | {"code": value.repair.code, "order": value.repair.order}
    if isinstance(value, Claim):
        blank = dict.fromkeys(("estimate", "interval", "units", "alpha"))
        return plain_data(vars(value) | blank | plain_data(value.estimate or {}))
    if isinstance(value, Estimate):
        fields = {"estimate": value.value, "interval": [value.low, value.high], "units": value.units}
        return plain_data(fields | {"alpha": value.alpha})
    if dataclasses.is_dataclass(value):
        return plain_data(vars(value))
    if isinstance(value, Mapping):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(diagnosis: Diagnosis, manifest: Mapping[str, Any]) -> str:
    lists = {name: [c for c in diagnosis.claims if c.verdict is verdict] for name, verdict in LISTS.items()}
    data = {
        "format": FORMAT,
        "valid": diagnosis.valid,
        "findings": diagnosis.findings,
        "improvements": diagnosis.improvements,
        **lists,
        "pipeline": diagnosis.pipeline,
    }
    return json.dumps(
        plain_data(data | {"manifest": manifest, "sections": diagnosis.sections}), indent=1, allow_nan=False
    )


def prepare(folder: Path) -> None:
    """Make sure that a report can be written, before the work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another with --out.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the folder {folder}. Choose another with --out.")
    for file in (folder / f"{prefix}report{suffix}" for prefix in ("", EARLIER) for suffix in _SIGNATURES):
        if (file.exists() or file.is_symlink()) and not _is_ours(file):
            raise InputError(
                f"{file} was not written by worldprobe, and would be lost. Move it, or choose another --out."
            )


def _is_ours(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            opening = stream.read(_OPENING_BYTES)
    except OSError:
        return False
    return not opening or bool(_SIGNATURES[file.suffix].match(opening))


def write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write every file in full under another name, and only then put them in place."""
    drafts = {name: folder / f".{name}.{uuid.uuid4().hex}.tmp" for name in files}
    try:
        for name, content in files.items():
            with drafts[name].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
