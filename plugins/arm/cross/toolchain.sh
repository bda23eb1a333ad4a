# For the other scripts to source: the cross tools, and an aarch64 Python unpacked into a cache.
#
# Every cache entry is named after a hash of all that goes into it and never changes once made,
# so checkouts can share the cache and none runs another's code.

CROSS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PLUGIN=$(dirname "$CROSS")
CHECKOUT=$(dirname "$(dirname "$PLUGIN")")
CACHE=${PLUGDNN_ARM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/plugdnn-arm}
HOST_PYTHON=${PYTHON:-python3}
CROSS_CC=${PLUGDNN_ARM_CC:-aarch64-linux-gnu-gcc}
TOOL_PACKAGES=(qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
UNAVAILABLE=69 # The exit status when this machine lacks something that cannot be installed unasked.

digest() { sha256sum | cut -c1-16; }

has_tools() {
    command -v qemu-aarch64 >/dev/null && $CROSS_CC -E -include stdio.h - </dev/null &>/dev/null
}

# Installs the tools if they are missing, or else names the command that would.
install_tools() {
    has_tools && return
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo -n "${as_root[@]}")
    if command -v apt-get >/dev/null && "${as_root[@]}" true 2>/dev/null; then
        echo "Installing ${TOOL_PACKAGES[*]}" >&2
        "${as_root[@]}" apt-get -qq update >&2 || true # An unrelated source may be unreachable.
        "${as_root[@]}" apt-get -qq install -y --no-install-recommends "${TOOL_PACKAGES[@]}" >&2 ||
            true
    fi
    has_tools && return
    echo "QEMU or the aarch64 cross compiler is missing. On Debian, run:" >&2
    echo "  sudo apt-get install --no-install-recommends ${TOOL_PACKAGES[*]}" >&2
    return $UNAVAILABLE
}

# cached FOLDER COMMAND...: has `COMMAND... FOLDER` fill the folder, unless it has done so before.
cached() {
    local folder=$1
    shift
    if [[ ! -e $folder/.complete ]]; then
        mkdir -p "$(dirname "$folder")"
        (
            flock 9
            [[ -e $folder/.complete ]] && exit
            rm -rf "$folder"
            mkdir "$folder"
            "$@" "$folder" >&2 </dev/null
            touch "$folder/.complete"
        ) 9>"$folder.lock"
    fi
}

# Unpacks the distribution's arm64 packages. It needs no root, and leaves the host's apt as it is.
unpack_python() {
    local root=$1 apt=$1/apt
    echo "Unpacking an aarch64 Python into $root"
    mkdir -p "$apt/lists/partial" "$apt/cache/archives/partial"
    : >"$apt/status"
    local options=(
        -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)" -o "Dir::State::Lists=$apt/lists"
        -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt/cache"
    )
    if [[ ${PLUGDNN_ARM_APT_SOURCES:-} ]]; then
        options+=(-o "Dir::Etc::SourceList=$PLUGDNN_ARM_APT_SOURCES" -o Dir::Etc::SourceParts=-)
    fi
    apt-get "${options[@]}" update 2>"$apt/log" || true # Some sources have no arm64 packages.
    if ! apt-get "${options[@]}" install -yd --no-install-recommends \
        python3 libpython3-dev libgomp1 libstdc++6; then
        cat "$apt/log"
        echo "apt found no arm64 Python. Set PLUGDNN_ARM_APT_SOURCES to a sources.list that has one."
        return $UNAVAILABLE
    fi
    for package in "$apt"/cache/archives/*.deb; do dpkg -x "$package" "$root"; done
    rm -r "$apt"
    # Where /lib is only a link, the packages leave making it to the installer.
    [[ -e $root/lib ]] || ln -s usr/lib "$root/lib"
    # The host compiles bytecode many times faster. It is ignored if the two versions differ.
    "$HOST_PYTHON" -m compileall -q -j0 "$root"/usr/lib/python3.* >/dev/null || true
}

# install_wheels PIP_ARGUMENTS... FOLDER
install_wheels() {
    local platforms=(--platform={linux,manylinux2014,manylinux_2_{27,28,31,34}}_aarch64)
    "$HOST_PYTHON" -m pip install -q --root-user-action=ignore --no-warn-conflicts \
        --only-binary=:all: --python-version "$PYTHON_VERSION" "${platforms[@]}" \
        "${@:1:$#-1}" --target "${!#}"
}

# Sets SYSROOT and PYTHON_VERSION.
need_sysroot() {
    SYSROOT=$CACHE/sysroot-$({ declare -f unpack_python; cat /etc/os-release; } | digest)
    cached "$SYSROOT" unpack_python
    PYTHON_VERSION=$(readlink "$SYSROOT/usr/bin/python3")
    PYTHON_VERSION=${PYTHON_VERSION#python}
}

# need_packages REQUIREMENTS_FILE: sets PACKAGES to a folder that holds them.
need_packages() {
    PACKAGES=$CACHE/packages-$({ echo "$PYTHON_VERSION"; cat "$1"; } | digest)
    cached "$PACKAGES" install_wheels -r "$1"
}

install_build_tools() {
    "$HOST_PYTHON" -m pip install -q --root-user-action=ignore --no-warn-conflicts --target "$1" \
        "setuptools>=70.1" "cffi>=1.16"
}

# Copies the plugin to SOURCES, so that what is hashed is what is built, and sets BUILD_TOOLS.
need_sources() {
    SOURCES=$(mktemp -d)
    trap 'rm -rf "$SOURCES"' EXIT
    tar -C "$PLUGIN" -ch --exclude=__pycache__ \
        pyproject.toml setup.py build_kernels.py MANIFEST.in kernels plugdnn_arm | tar -C "$SOURCES" -x
    BUILD_TOOLS=$CACHE/build-tools-$({ declare -f install_build_tools; "$HOST_PYTHON" -VV; } | digest)
}

# Cross-compiles SOURCES into a wheel in the folder given. An isolated build would fetch cffi for
# the wrong machine, so the backend is called directly.
build_wheel() {
    cached "$BUILD_TOOLS" install_build_tools
    echo "Cross-compiling plugdnn-arm"
    local headers="-I$SYSROOT/usr/include/python$PYTHON_VERSION -idirafter $SYSROOT/usr/include"
    (
        cd "$SOURCES"
        CC=$CROSS_CC LDSHARED="$CROSS_CC -shared" CFLAGS="$headers -g0" CPPFLAGS= LDFLAGS= \
            _PYTHON_HOST_PLATFORM=linux-aarch64 PYTHONPATH=$BUILD_TOOLS \
            PYTHONDONTWRITEBYTECODE= "$HOST_PYTHON" -S -c \
            'import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1])' "$1" >/dev/null
    )
}
