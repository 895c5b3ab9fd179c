"""Installs as users make them, each in a new environment outside the checkout. Run `make test-setup` first.

pip is told that it is on a Jetson, so it chooses what it would there, as x86-64 wheels. Each of those versions must
also have an aarch64 wheel.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ON_A_JETSON = (
    "import platform, runpy; platform.machine = lambda: 'aarch64'; platform.release = lambda: '5.15.148-tegra'; "
    "runpy.run_module('pip', run_name='__main__')"
)
WHERE = "import cv2, numpy; print(cv2.__file__, cv2.__version__, numpy.__file__, numpy.__version__)"
DOCTOR = ["tests/workflows/test_doctor.py", "tests/workflows/test_doctor_on_gpu.py"]
RUNTIME_TESTS = ["tests/core", "tests/runtime", "tests/video", "tests/flight", *DOCTOR]
TENSORRT = dict(re.findall(r"([\d.]+):(tensorrt-\S+)", (ROOT / "Makefile").read_text()))
GLIBC_MINOR = {"3.10": 35, "3.12": 39}  # of Ubuntu 22.04 and 24.04


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def new_environment(python, folder):
    run(python, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", "-qU", "pip")
    return folder / "bin/python", next(folder.glob("lib/python*/site-packages"))


def check_on_jetpack(python, wheel, cuda, scratch):
    system, system_packages = new_environment(python, scratch / "system")
    run(system, "-m", "pip", "install", "-q", "numpy==1.26.4", "opencv-python-headless==4.8.1.78")
    shutil.rmtree(next(system_packages.glob("opencv*.dist-info")))  # JetPack's comes from apt, unknown to pip
    python, packages = new_environment(python, scratch / "venv")
    (packages / "system.pth").write_text(f"{system_packages}\n")
    before = run(python, "-c", WHERE)
    run(python, "-c", ON_A_JETSON, "install", "-q", "--report", "chosen.json", f"{wheel}[{cuda},flight,benchmark]")
    if (after := run(python, "-c", WHERE)) != before:
        sys.exit(f"The install changed NumPy or OpenCV from {before} to {after}")
    chosen = [one["metadata"] for one in json.loads(Path("chosen.json").read_text())["install"]]
    pins = [f"{one['name']}=={one['version']}" for one in chosen if one["name"] != "aeroedge"]
    if nvrtc := [pin for pin in pins if "nvrtc" in pin]:
        sys.exit(f"The install brought {nvrtc[0]}, which would be found before JetPack's NVRTC")
    version = packages.parent.name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, GLIBC_MINOR[version] + 1)]
    wheels_only = ["--no-deps", "--only-binary=:all:", "--platform=manylinux2014_aarch64", *platforms]
    run(python, "-m", "pip", "install", "-q", "--dry-run", "--target", "unused", *wheels_only, *pins)
    print(f"Python {version}: NumPy, OpenCV and NVRTC are left alone. These have aarch64 wheels: {' '.join(pins)}")
    return python


def run_the_runtimes_tests(python, scratch):
    """From a copy without the source, so that it is the installed package that is tested."""
    run(python, "-m", "pip", "install", "-q", "pytest", "pytest-xdist", "PyGObject<3.51")
    for version, package in TENSORRT.items():  # the real bindings vet the TensorRT double
        run(
            python,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            python.parents[1] / "tensorrt" / version,
            package,
        )
    (python.parents[1] / "tensorrt" / "python").symlink_to(python)
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, scratch / name)
    shutil.copy(ROOT / "pyproject.toml", scratch)
    for choice in (["-m", "not gpu"], ["-m", "gpu", "--gpu=simulated"]):
        command = [python, "-m", "pytest", "-q", "-n2", "-rfE", "--tb=short", *choice, *RUNTIME_TESTS]
        subprocess.run([*command, "--ignore=tests/runtime/backends"], check=True)


def run_the_main_job(python):
    """With no network, and a home that cannot be written to."""
    alone = ["unshare", "--map-root-user", "--net", "env", "-i", "HOME=/proc/none", python, "-m", "aeroedge"]
    print(run(*alone, "doctor"), run(*alone, "demo", "-o", "demo"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python310", default="python3.10")
    parser.add_argument("--python312", default="python3.12")
    parser.add_argument("--only", choices=["jetpack6", "jetpack7", "newest", "git"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        url = f"git+{ROOT.as_uri()}"  # the last commit, so that nothing uncommitted can make up for a gap
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", name, url)
        (wheel,) = Path(name).glob("*.whl")
        for case in [arguments.only] if arguments.only else ["jetpack6", "jetpack7", "newest", "git"]:
            (scratch := Path(name, case)).mkdir()
            os.chdir(scratch)
            print(f"--- {case}", flush=True)
            if case == "jetpack6":
                python = check_on_jetpack(arguments.python310, wheel, "cuda12", scratch)
                run(python, "-m", "pip", "install", "-q", "nvidia-cuda-nvrtc-cu12==12.6.85")  # plays JetPack's
                run_the_runtimes_tests(python, scratch)
            elif case == "jetpack7":
                print(run(check_on_jetpack(arguments.python312, wheel, "cuda13", scratch), "-m", "aeroedge", "doctor"))
            elif case == "newest":
                python, _ = new_environment(arguments.python312, scratch / "venv")
                run(python, "-m", "pip", "install", "-q", f"{wheel}[cuda13,flight,benchmark]")
                run_the_runtimes_tests(python, scratch)
            else:
                python, _ = new_environment(sys.executable, scratch / "venv")
                run(python, "-m", "pip", "install", "-q", f"aeroedge[train] @ {url}")
                run_the_main_job(python)


if __name__ == "__main__":
    main()
