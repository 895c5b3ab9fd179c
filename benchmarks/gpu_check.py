"""Run every GPU test and benchmark that this machine allows, and leave a report. It needs no network or install."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
HAS_GPU = "from aeroedge.runtime.backends.select import open_device; print(open_device('tensorrt').gpu)"


def unpack_missing_wheels(target):
    """Make the wheels of `make gpu-wheels` importable, where this Python lacks their packages."""
    for wheel in (ROOT / "wheels").glob("*.whl"):
        if not any(metadata.distributions(name=wheel.name.split("-")[0])):
            zipfile.ZipFile(wheel).extractall(target)


def run_step(title, arguments, limit_s, environment, report):
    print(f"{title}...", flush=True)
    started = time.monotonic()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": limit_s}
    try:
        run = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, check=False, **options)
        output = run.stdout
        verdict = "FAILED" if run.returncode else "passed"
    except subprocess.TimeoutExpired as stopped:
        output = stopped.stdout or b""
        verdict = "FAILED: out of time"
    text = output.decode(errors="replace").strip()
    section = f"## {title}: {verdict} in {time.monotonic() - started:.0f} s\n\n```\n{text}\n```\n\n"
    print(section, flush=True)
    with report.open("a", encoding="utf-8") as file:
        file.write(section)
    return verdict == "passed"


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True, help="a folder for report.md")
    parser.add_argument("--model", type=Path, help="an ONNX file to time, besides the starter")
    parser.add_argument("--image", type=Path, help="a picture to time on, in place of a generated scene")
    arguments = parser.parse_args()
    arguments.report.mkdir(parents=True, exist_ok=True)
    report = arguments.report / "report.md"
    report.write_text(f"# GPU check, {time.strftime('%Y-%m-%d')}\n\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as unpacked:
        unpack_missing_wheels(unpacked)
        paths = [str(ROOT), unpacked, *filter(None, [os.environ.get("PYTHONPATH")])]
        setting = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}, report
        if not run_step("GPU", ["-c", HAS_GPU], 30, *setting):
            sys.exit("gpu-check needs an NVIDIA GPU and aeroedge's dependencies; see docs/testing.md.")
        # Only these files, since others import packages that a GPU machine need not have.
        files = [
            path
            for path in sorted((ROOT / "tests").rglob("test_*.py"))
            if b"pytestmark = pytest.mark.gpu" in path.read_bytes()
        ]
        pytest = ["-m", "pytest", "-q", "--tb=short", "--all", "--gpu=real", "-m", "gpu and not simulated"]
        passed = [run_step("Tests", [*pytest, *files], 300, *setting)]
        image = ["--image", arguments.image.resolve()] if arguments.image else []
        for model in ["starter", *([arguments.model.resolve()] if arguments.model else [])]:
            benchmark = ["benchmarks/gpu_pipeline.py", "--model", model, *image]
            benchmark += ["--report", arguments.report.resolve() / Path(model).stem]
            passed.append(run_step(f"Benchmark of {Path(model).stem}", benchmark, 130, *setting))
        left_s = max(590 - (time.monotonic() - started), 1)
        passed.append(run_step("A prepared folder", [*pytest, "tests/test_prepared_for_a_board.py"], left_s, *setting))
    print(f"The report is {report}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
