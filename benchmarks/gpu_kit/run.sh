#!/bin/sh
# Runs hpcopt's GPU check with the Python that has CuPy: [PYTHON=python3] ./run.sh [--output-dir DIR] [--help]
# What that Python lacks is installed from wheels/ into a folder under TMPDIR, which is removed at the end.
set -eu
kit=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
built_for=$(cat "$kit/built-for")
if ! here=$("$python" -c 'import platform, sys; print("%d.%d %s" % (sys.version_info[:2] + (platform.machine(),)))'); then
    echo "$python does not run. Name the Python that has CuPy: PYTHON=/path/to/python $0" >&2
    exit 2
fi
if [ "$here" != "$built_for" ]; then
    echo "This kit is for Python $built_for, but $python is $here. Name another with PYTHON=/path/to/python," \
        "or build anew: make gpu-kit KIT_PYTHON=${here% *} KIT_MACHINE=${here#* }" >&2
    exit 2
fi
# Otherwise a checkout in the current folder would hide the kit's source.
export PYTHONSAFEPATH=1
exec "$python" "$kit/source/benchmarks/gpu_kit/start.py" "$@"
