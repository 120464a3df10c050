"""Builds a folder that runs gpu-check on a node without network or MPI. The build needs a package index."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_BYTES = 40_000_000
UNUSED = {"huggingface_hub", "matplotlib", "rich"}
"""Dependencies that the check never imports."""
LEFT_TO_THE_NODE = {"llvmlite", "numba", "numpy"}
"""LLVM alone is larger than the kit may be, and CuPy brings NumPy."""
INSTALLER = ["pip", "packaging"]
INDIRECT = ["markupsafe>=2.0"]
"""What the carried wheels import beyond the listed dependencies."""
NEWEST_GLIBC = 28
"""RHEL 8's."""


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0]


def requirements() -> list[str]:
    """What the check needs besides CuPy and NVIDIA's libraries. Both CUDA extras have the same frontend."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    cuda = [line for line in extras["cuda13"] if _name(line) in ("nvidia-cudnn-frontend", "numpy")]
    lines = [*project["dependencies"], *cuda, *extras["mpich"], *INDIRECT]
    return [line for line in lines if _name(line) not in UNUSED]


def download(wanted: list[str], python: str, machine: str, folder: Path) -> None:
    # pip would judge a marker by its own Python, so the wheels are chosen to suit every version.
    wanted = [line.partition(";")[0] for line in wanted]
    tags = [f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 16, -1)] + ["manylinux2014"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    if subprocess.run([*command, *(f"--platform={tag}_{machine}" for tag in tags), *wanted]).returncode:
        sys.exit(f"pip could not fetch the wheels for Python {python} on {machine}; its message is above.")


def assemble(kit: Path, python: str, machine: str) -> None:
    needed = requirements()
    carried = [line for line in needed if _name(line) not in LEFT_TO_THE_NODE]
    download([*carried, *INSTALLER], python, machine, kit / "wheels")
    for package in ("hpcopt", "benchmarks"):
        shutil.copytree(
            ROOT / package, kit / "source" / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(Path(__file__).with_name("run.sh"), kit)
    shutil.copy(ROOT / "benchmarks" / "gpu_check" / "README.md", kit / "README.md")
    (kit / "requirements.txt").write_text("\n".join(needed) + "\n")
    (kit / "built-for").write_text(f"{python} {machine}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the node's Python version")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="its processor")
    parser.add_argument(
        "--to", type=Path, default=ROOT / "dist" / "gpu-kit", help="an earlier kit is replaced"
    )
    args = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", args.python) or int(args.python[2:]) < 11:
        parser.error(f"--python {args.python} is not a version such as 3.12; hpcopt needs 3.11 or newer")
    if args.to.exists() and not (args.to / "built-for").is_file():
        parser.error(f"{args.to} exists and is not a kit; remove it, or name another folder")
    args.to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.to.parent) as scratch:
        kit = Path(scratch, "kit")
        assemble(kit, args.python, args.machine)
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            sys.exit(
                f"The kit takes {size / 1e6:.1f} MB, over {MOST_BYTES / 1e6:.0f}. Leave a wheel to the node."
            )
        shutil.rmtree(args.to, ignore_errors=True)
        kit.rename(args.to)
    print(
        f"{args.to}: {size / 1e6:.1f} MB, for Python {args.python} on {args.machine}. On the node, start run.sh."
    )


if __name__ == "__main__":
    main()
