# shellcheck shell=sh
# Shared by the scripts in this folder, which set $root and source it.
# shellcheck disable=SC2034,SC2154 # The callers read and set these variables.

# What a build of the library, the CPU plugin and the command needs, by Debian's names.
BUILD_PACKAGES="gcc libc6-dev meson ninja-build pkgconf libltdl-dev libjansson-dev libpcre2-dev"
# What each GPU plugin needs, and then its stand-in. Debian 12 has clang-22 in bookworm-security.
HIP_PACKAGES="clang-22 lld-22 zlib1g-dev"
HIP_TEST_PACKAGES="$HIP_PACKAGES libmsgpack-dev"
XPU_PACKAGES="clang-22 libze-dev"
XPU_TEST_PACKAGES="$XPU_PACKAGES ocl-icd-opencl-dev spirv-tools"
WINDOWS_PACKAGES="gcc-mingw-w64-x86-64-posix libz-mingw-w64-dev dpkg-dev $HIP_TEST_PACKAGES"
SANITIZER_PACKAGES="clang libclang-rt-dev libomp-dev libcmocka-dev"

CPU_ONLY="-Dcuda=disabled -Dhip=disabled -Dxpu=disabled"
cache=${XDG_CACHE_HOME:-${HOME-}/.cache}/kbit

say() {
    printf '%s\n' "$*" >&2
}

die() {
    say "${0##*/}: $*"
    exit 1
}

# Prints the comment at the top of the script.
usage() {
    sed -n '2,/^set/s/^# \{0,1\}//p' "$0"
}

# read_build_dir DEFAULT ARGUMENT...
# For a script that takes [BUILD_DIR] [OPTION]...: makes that folder, and sets $build to its full
# path and $arguments_read to the count that the caller must shift.
read_build_dir() {
    case ${2-} in
    -h | --help) usage && exit ;;
    '' | -*) build=$1 arguments_read=0 ;;
    *) build=$2 arguments_read=1 ;;
    esac
    mkdir -p "$build"
    build=$(CDPATH='' cd -- "$build" && pwd)
}

# is_among WORD WORDS...
is_among() {
    word=$1
    shift
    case " $* " in
    *" $word "*) ;;
    *) return 1 ;;
    esac
}

# A short name for what is on stdin, so that a cached result is made again when its recipe changes.
digest() {
    sha256sum | cut -c1-12
}

is_set_up() {
    [ -f "$build/build.ninja" ]
}

# set_up MESON_OPTION... configures $build, for the first time or again.
set_up() {
    ! is_set_up || set -- --reconfigure "$@"
    meson setup "$build" "$root" "$@"
}

# set_up_sanitized SANITIZERS MESON_OPTION... does so once, with clang and for the CPU alone.
set_up_sanitized() {
    install_packages "$SANITIZER_PACKAGES"
    sanitizers=$1
    shift
    # shellcheck disable=SC2086 # The list is split into options on purpose.
    is_set_up || CC=clang meson setup "$build" "$root" -Dtests=enabled $CPU_ONLY \
        -Db_sanitize="$sanitizers" -Db_lundef=false "$@"
}

# Sets $python to one that has pytest: KBIT_PYTHON, or else the system's.
find_pytest() {
    python=${KBIT_PYTHON:-python3}
    "$python" -c 'import pytest' 2>/dev/null && return
    [ -z "${KBIT_PYTHON-}" ] || die "KBIT_PYTHON is $KBIT_PYTHON, which cannot import pytest"
    install_packages python3-pytest
    python=/usr/bin/python3
}

# Many tests start a process, and each would otherwise compile PyTorch again.
keep_bytecode() {
    unset PYTHONDONTWRITEBYTECODE
    export PYTHONPYCACHEPREFIX="${PYTHONPYCACHEPREFIX:-$build/bytecode}"
}

is_installed() {
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | sort -u)" = installed ]
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then
        "$@"
    else
        sudo "$@"
    fi
}

# install_packages [PACKAGE]...
# Installs whichever of BUILD_PACKAGES and its arguments are missing, and says which. An argument
# may be a list.
install_packages() {
    if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
        say "This system has no apt. Going on as if it had the equivalents of: $BUILD_PACKAGES $*"
        return
    fi
    missing=
    # shellcheck disable=SC2048 # The lists are split into package names on purpose.
    for package in $BUILD_PACKAGES $*; do
        is_installed "$package" || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    if [ "$(id -u)" -ne 0 ] && ! command -v sudo >/dev/null; then
        die "packages are missing and there is no sudo. As root, run: apt-get install$missing"
    fi
    say "Installing:$missing"
    # Scripts that run side by side take turns, where apt would refuse the second.
    (
        flock 9
        # One unreachable source fails the update, while another may still have the packages.
        as_root apt-get -qq update || true
        # shellcheck disable=SC2086 # The list is split into package names on purpose.
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get -qq install -y --no-install-recommends $missing >/dev/null 9<&-
    ) 9</etc/apt || die "could not install:$missing"
}

is_offered() {
    ! command -v apt-cache >/dev/null || apt-cache show "$1" >/dev/null 2>&1
}

# install_if_offered LIST
# As install_packages, but installs none of them if apt's sources lack one.
install_if_offered() {
    for package in $1; do
        is_offered "$package" || as_root apt-get -qq update || true
        if ! is_offered "$package"; then
            say "apt does not offer $package, so what needs it is left out."
            return
        fi
    done
    install_packages "$1"
}
