"""`aeroedge doctor`: what this machine has, and whether it works."""

import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from aeroedge.core.errors import AeroEdgeError, first_line
from aeroedge.core.files import as_utf8, whole_file
from aeroedge.core.overwriting import DIAGNOSIS, check_outputs
from aeroedge.core.prepared import Backend
from aeroedge.runtime import machine
from aeroedge.runtime.backends.select import check_backend
from aeroedge.workflows.diagnosis.finding import Finding
from aeroedge.workflows.diagnosis.inventory import inventory
from aeroedge.workflows.diagnosis.self_test import SelfTest

_UNFINISHED = Finding("failed", "this check did not finish: it crashed, hung or was stopped")
_NEEDED = ("CUDA", "TensorRT", "OpenCV", "FP16 engine")  # by every check of the self-test that follows


def doctor(
    report: str | Path | None = None,
    *,
    backend: Backend | None = None,
    replace: bool = False,
    on_finding: Callable[[str, Finding], None] = lambda *_: None,
) -> dict[str, Finding]:
    """Each check's finding, by name. `report` is written before each check too, in case a driver brings Python down."""
    backend = backend or ("tensorrt" if machine.has_nvidia_gpu() else "onnxruntime")
    check_backend(backend)
    check_outputs([(Path(report), DIAGNOSIS)] if report else [], (), replace)
    findings: dict[str, Finding] = {}
    with tempfile.TemporaryDirectory() as scratch:
        self_test = SelfTest(Path(scratch), backend).checks()
        for name, check in (inventory(backend == "tensorrt" or not machine.has_nvidia_gpu()) | self_test).items():
            _write(report, findings | {name: _UNFINISHED})
            lacking = [one for one in _NEEDED if one in findings and findings[one].state == "failed"]
            skipped = name in self_test and lacking and Finding("missing", f"not tried, for want of {lacking[0]}")
            findings[name] = skipped or _outcome(check)
            on_finding(name, findings[name])
    _write(report, findings)
    return findings


def _outcome(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except AeroEdgeError as error:  # its message holds its remedy
        return Finding("failed", str(error), trace=traceback.format_exc())
    except Exception as error:  # a broken install can fail in any way, and the other checks are still wanted
        return Finding("failed", f"{type(error).__name__}: {first_line(error)}", trace=traceback.format_exc())


def _write(report: str | Path | None, findings: dict[str, Finding]) -> None:
    if report:
        parts = ((f"{name}: {one.state}: {one.detail}", one.fix, one.trace) for name, one in findings.items())
        with whole_file(Path(report)) as draft:
            draft.write_text(as_utf8("".join(f"{text}\n" for part in parts for text in part if text)), encoding="utf-8")
