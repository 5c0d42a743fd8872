# shellcheck shell=sh
# Shared by the scripts in this folder, which source it.

# What a build of the library, the CPU plugin and the command needs, by Debian's names.
BUILD_PACKAGES="gcc libc6-dev meson ninja-build pkgconf libltdl-dev libjansson-dev libpcre2-dev"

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
# shellcheck disable=SC2034 # The caller reads it.
read_build_dir() {
    case ${2-} in
    -h | --help) usage && exit ;;
    '' | -*) build=$1 arguments_read=0 ;;
    *) build=$2 arguments_read=1 ;;
    esac
    mkdir -p "$build"
    build=$(CDPATH='' cd -- "$build" && pwd)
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

# install_if_offered PACKAGE...
# As install_packages, but installs none of them if apt's sources lack one.
install_if_offered() {
    for package in "$@"; do
        is_offered "$package" || as_root apt-get -qq update || true
        if ! is_offered "$package"; then
            say "apt does not offer $package, so what needs it is left out."
            return
        fi
    done
    install_packages "$@"
}
