#!/bin/sh
# Run the window tests on Windows Python under Wine, with the real pydirectinput:
#     tests/hollow_knight/wine.sh DIR [pytest options]
# It needs micromamba, and Debian's xvfb, xauth, xdotool, wine and wine64. DIR takes about 2 GB.
set -eu
mkdir -p "${1:?name a folder for the Windows Python}"
dir=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
export WINEPREFIX="$dir/prefix" WINEDEBUG=-all
if [ ! -e "$dir/ready" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create -y -q -p "$dir/python" \
        --platform win-64 -c conda-forge python=3.11
    install() {
        python -m pip install -q --platform win_amd64 --python-version 3.11 --only-binary=:all: \
            --no-compile --target "$dir/python/Lib/site-packages" --upgrade "$@"
    }
    # pip judges markers by the host, so what differs on Windows is named here.
    install --no-deps "$(grep '^torch==' requirements.txt)"
    install filelock typing_extensions sympy networkx jinja2 fsspec colorama pygame-ce \
        $(grep -oE '^(numpy|matplotlib|mss|pydirectinput|pillow|tqdm)==[0-9.]+' requirements.txt)
    WINEDLLOVERRIDES="mscoree,mshtml=" \
        xvfb-run -a sh -c 'wineboot -i && wine winecfg -v win10 && wineserver --wait'
    touch "$dir/ready"
fi
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b" KMP_AFFINITY=disabled
WINDOWS_PYTHON="$dir/python/python.exe" python -m pytest -m long tests/hollow_knight "$@"
