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
# Once one of these has failed, the rest of the self-test is skipped.
_SELF_TEST_PREREQUISITES = ("CUDA", "TensorRT", "OpenCV", "FP16 engine")


def doctor(
    report: str | Path | None = None,
    *,
    backend: Backend | None = None,
    replace: bool = False,
    on_finding: Callable[[str, Finding], None] = lambda *_: None,
) -> dict[str, Finding]:
    """Run every check, and return the findings by name.

    `report` is written again before each check, so that it names the check if a driver crashes the process.
    """
    has_gpu = machine.has_nvidia_gpu()
    if not backend:
        backend = "tensorrt" if has_gpu else "onnxruntime"
    check_backend(backend)
    if report:
        check_outputs([(Path(report), DIAGNOSIS)], (), replace)

    findings: dict[str, Finding] = {}
    with tempfile.TemporaryDirectory() as scratch:
        self_test = SelfTest(Path(scratch), backend).checks()
        checks = inventory(needs_tensorrt=backend == "tensorrt" or not has_gpu) | self_test
        for name, check in checks.items():
            _write_report(report, findings | {name: _UNFINISHED})
            prerequisite = _failed_prerequisite(findings)
            if name in self_test and prerequisite:
                findings[name] = Finding("missing", f"not tried, since the {prerequisite} check failed")
            else:
                findings[name] = _run_check(check)
            on_finding(name, findings[name])
    _write_report(report, findings)
    return findings


def _failed_prerequisite(findings: dict[str, Finding]) -> str | None:
    for name in _SELF_TEST_PREREQUISITES:
        if name in findings and findings[name].state == "failed":
            return name
    return None


def _run_check(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except AeroEdgeError as error:  # its message holds its remedy
        return Finding("failed", str(error), trace=traceback.format_exc())
    except Exception as error:  # a broken install can fail in any way, and the other checks are still wanted
        return Finding("failed", f"{type(error).__name__}: {first_line(error)}", trace=traceback.format_exc())


def _write_report(report: str | Path | None, findings: dict[str, Finding]) -> None:
    if not report:
        return
    text = ""
    for name, finding in findings.items():
        text += f"{name}: {finding.state}: {finding.detail}\n"
        if finding.fix:
            text += f"{finding.fix}\n"
        if finding.trace:
            text += f"{finding.trace}\n"
    with whole_file(Path(report)) as draft:
        draft.write_text(as_utf8(text), encoding="utf-8")
