"""JetPack 6's aarch64 Python and wheels, run by qemu-user on a board that is made of files.

`python -m tests.arm.emulator FOLDER` installs them. There is no GPU, so engines run on the emulated CPU.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[2]
QEMU = "qemu-aarch64-static"
TOOLS = {
    QEMU: "On Debian and Ubuntu: sudo apt install qemu-user-static",
    "micromamba": "See https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html",
}
# JetPack 6 has glibc 2.35. The nearest that conda-forge has takes the same wheels.
CONDA_PACKAGES = ["python=3.10", "pip", "libstdcxx", "sysroot_linux-aarch64=2.34"]
# They stand in for what JetPack installs with apt.
JETPACK_WHEELS = ["opencv-python-headless==4.8.1.78", "nvidia-cuda-nvrtc-cu12==12.6.85"]
KERNEL = "5.15.148-tegra"
CORES_IN_A_CLUSTER = 4
# A Cortex-A78AE, as the kernel describes it.
CORE = """processor\t: {number}
model name\t: ARMv8 Processor rev 1 (v8l)
BogoMIPS\t: 62.50
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1
"""


class Board:
    """An Orin with `present` cores, of which those numbered in `online` run."""

    def __init__(self, stack, root, online, present):
        self.stack, self.root = stack, root
        self.online, self.present = list(online), present
        for name, text in _cpu_files(self.online, present).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        for name in ("lib", "lib64"):
            (root / name).symlink_to(_sysroot(stack) / "lib64")

    def python(self, *arguments):
        """The finished process, whatever its exit status."""
        command = [*_python(self.stack, self.root), *map(str, arguments)]
        # Nothing else of this machine's environment, whose paths lead to x86 libraries.
        environment = {
            "HOME": str(self.root),
            "PYTHONPATH": f"{ROOT}:{self.stack / 'jetpack'}",
            "OPENBLAS_NUM_THREADS": "1",
        }
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)

    def aeroedge(self, *arguments):
        """What the command printed. It must succeed."""
        run = self.python("-m", "aeroedge", *arguments)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout


def _cpu_files(online, present):
    cpu = "sys/devices/system/cpu"
    files = {
        "proc/cpuinfo": "\n".join(CORE.format(number=core) for core in online),
        f"{cpu}/kernel_max": 255,
        f"{cpu}/possible": _as_ranges(range(present)),
        f"{cpu}/present": _as_ranges(range(present)),
        f"{cpu}/online": _as_ranges(online),
    }
    for core in range(present):
        cluster = core // CORES_IN_A_CLUSTER
        siblings = _as_ranges(other for other in online if other // CORES_IN_A_CLUSTER == cluster)
        # An offline core keeps its clocks' limits. Without them, cpuinfo sorts it last and the fault does not show.
        files[f"{cpu}/cpu{core}/cpufreq/cpuinfo_min_freq"] = 115_200
        files[f"{cpu}/cpu{core}/cpufreq/cpuinfo_max_freq"] = 1_510_400
        topology = {"physical_package_id": cluster, "core_siblings_list": siblings, "cluster_cpus_list": siblings}
        for name, value in topology.items():
            if core in online:
                files[f"{cpu}/cpu{core}/topology/{name}"] = value
            else:  # a folder in its place cannot be read, whereas qemu would take a missing file from this machine
                files[f"{cpu}/cpu{core}/topology/{name}/unreadable"] = ""
    return files


def _as_ranges(cores):
    """As the kernel writes them: "0-1,4"."""
    runs = []
    for core in cores:
        if runs and runs[-1][-1] == core - 1:
            runs[-1].append(core)
        else:
            runs.append([core])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _sysroot(stack):
    return stack / "python/aarch64-conda-linux-gnu/sysroot"


def _python(stack, root):
    """qemu looks for each path under `root` first. Neoverse N1 has the Orin's instruction set, Armv8.2."""
    libraries = f"{stack / 'python/lib'}:{stack / 'jetpack/nvidia/cuda_nvrtc/lib'}"
    options = ["-cpu", "neoverse-n1", "-r", KERNEL, "-L", str(root), "-E", f"LD_LIBRARY_PATH={libraries}"]
    return [find_tool(QEMU), *options, str(stack / "python/bin/python3.10"), "-s"]


def find_tool(name):
    path = shutil.which(name)
    if not path:
        sys.exit(f"make test-arm needs {name}, which is not on PATH. {TOOLS[name]}")
    return path


def install(stack):
    """From nothing, so that a package which pyproject.toml no longer asks for does not stay."""
    for tool in TOOLS:
        find_tool(tool)
    for name in ("python", "jetpack"):
        shutil.rmtree(stack / name, ignore_errors=True)

    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", stack / "python", "--platform", "linux-aarch64"]
    subprocess.run([*create, "--override-channels", "--channel", "conda-forge", *CONDA_PACKAGES], check=True)

    # pip runs emulated too, so that it reads the markers and picks the wheels as on a board. It can start no other
    # aarch64 program there, so it is given the checkout's requirements and not the checkout to build.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["cuda12"]
    pip = [*_python(stack, _sysroot(stack)), "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-compile"]
    environment = os.environ | {"PIP_ROOT_USER_ACTION": "ignore", "PYTHONPATH": ""}
    subprocess.run([*pip, *requirements], env=environment, check=True)
    subprocess.run([*pip, "--no-deps", "--target", stack / "jetpack", *JETPACK_WHEELS], env=environment, check=True)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
