# shellcheck shell=sh
# Shared by the scripts in this folder, which source it.

# What a build of the library, the CPU plugin and the command needs, by Debian's names.
BUILD_PACKAGES="gcc libc6-dev meson ninja-build pkgconf libltdl-dev libjansson-dev"

say() {
    printf '%s\n' "$*" >&2
}

die() {
    say "${0##*/}: $*"
    exit 1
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
# Installs whichever of BUILD_PACKAGES and its arguments are missing, and says which.
install_packages() {
    if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
        say "This system has no apt. Going on as if it had the equivalents of: $BUILD_PACKAGES $*"
        return
    fi
    missing=
    for package in $BUILD_PACKAGES "$@"; do
        is_installed "$package" || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    if [ "$(id -u)" -ne 0 ] && ! command -v sudo >/dev/null; then
        die "packages are missing and there is no sudo. As root, run: apt-get install$missing"
    fi
    say "Installing:$missing"
    # One unreachable source fails the update, while the packages may still be had from another.
    as_root apt-get -qq update || true
    # shellcheck disable=SC2086 # The list is split into package names on purpose.
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install -y --no-install-recommends $missing >/dev/null ||
        die "could not install:$missing"
}
