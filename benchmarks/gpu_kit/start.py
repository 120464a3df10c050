"""What the kit's run.sh starts: installs what the node lacks into a scratch prefix, then runs gpu-check.

It imports only the standard library and the kit's own wheel of `packaging`, and leaves the node's Python as it is.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import NoReturn

SOURCE = Path(__file__).parents[2]
KIT = SOURCE.parent
WHEELS = {path.name.partition("-")[0].lower(): path for path in sorted(KIT.glob("wheels/*.whl"))}
CUPY = 'cupy: install "cupy-cuda13x[ctk]" (cupy-cuda12x for a V100, or a driver older than 580)'


def refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def unmet() -> dict[str, str]:
    """By wheel name, each requirement that this Python does not meet, and what it has instead."""
    sys.path.insert(0, str(WHEELS["packaging"]))
    from packaging.requirements import Requirement

    found = {}
    for wanted in map(Requirement, (KIT / "requirements.txt").read_text().splitlines()):
        version = next((each.version for each in metadata.distributions(name=wanted.name)), None)
        applies = not wanted.marker or wanted.marker.evaluate()
        if applies and not (version and wanted.specifier.contains(version, prereleases=True)):
            name = wanted.name.replace("-", "_").lower()
            found[name] = (
                f"{wanted.name}{wanted.specifier}: {f'has {version}' if version else 'not installed'}"
            )
    return found


def has_mpi() -> bool:
    """Whether there is an mpirun, and a library that mpi4py can load."""
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    code = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI"
    return bool(mpirun) and not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def choose_wheels() -> list[str]:
    lacking = unmet()
    lacking.pop("mpich", None)
    missing = [text for name, text in lacking.items() if name not in WHEELS]
    if missing := missing + [CUPY] * (not util.find_spec("cupy")):
        refuse(
            "\n  ".join([f"{sys.executable} lacks what the kit does not carry:", *missing])
            + f"\nName another Python with PYTHON=..., or install these. Wheels put in {KIT / 'wheels'} are used too,"
            " except CuPy's."
        )
    # A launcher, its library and mpi4py must belong together, so it is all of the node's or all of the kit's.
    return sorted({*lacking, "mpich", "mpi4py"} if "mpi4py" in lacking or not has_mpi() else lacking)


def install(names: list[str], prefix: Path) -> None:
    # --target would drop MPICH's library. Without --ignore-installed, pip removes the node's own versions.
    command = [
        sys.executable,
        WHEELS["pip"] / "pip",
        "--isolated",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
    ]
    command += ["--ignore-installed", "--no-cache-dir", "--no-compile", "--prefix", prefix]
    done = subprocess.run([*command, *map(WHEELS.get, names)], capture_output=True, text=True)
    if done.returncode:
        refuse(f"{done.stderr.strip()}\nThe install into {prefix} failed. TMPDIR names another place for it.")
    print(
        f"Installed into {prefix}: {', '.join(WHEELS[name].name.partition('-')[0] for name in names)}",
        flush=True,
    )


def use(prefix: Path) -> list[str]:
    """Sets the environment, and returns flags for gpu-check. Debian's Python installs under `local`."""
    # As with any install, what the user's own PYTHONPATH holds comes first.
    paths = [SOURCE, os.environ.get("PYTHONPATH"), *prefix.glob("**/python3*/*-packages")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    for mpirun in prefix.glob("**/bin/mpirun"):
        if not os.access(mpirun, os.X_OK):
            refuse(f"Programs cannot run from {prefix}. Set TMPDIR to a folder where they can.")
        os.environ["MPI4PY_LIBMPI"] = str(mpirun.parents[1] / "lib" / "libmpi.so.12")
        return ["--mpirun", str(mpirun)]
    return []


def main() -> int:
    names = choose_wheels()
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as prefix:
        if names:
            install(names, Path(prefix))
        flags = use(Path(prefix))
        check = subprocess.Popen([sys.executable, "-m", "benchmarks.gpu_check", *flags, *sys.argv[1:]])
        # The check ends its own ranks, and the prefix goes after it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: check.terminate())
        return check.wait()


if __name__ == "__main__":
    sys.exit(main())
