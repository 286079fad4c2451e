#!/usr/bin/env bash
# A headless renderer, what OpenCV needs in gym-pusht, a C++ compiler and a browser for the tests, on Debian or Ubuntu.
set -euo pipefail
packages=(libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0 g++ make git)
# Ubuntu has Chromium only as a snap. There, the report's test uses any Chrome that is installed.
if grep -qx ID=debian /etc/os-release; then packages+=(chromium); fi
if ! dpkg -s "${packages[@]}" > /dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi
