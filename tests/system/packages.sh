# shellcheck shell=bash
# Installs Debian, PyPI and npm packages, and earlier releases, for the system tests and CI.
# Source it, as root.

# Outside the checkout and the home directory, which other accounts may be unable to read.
: "${HANSA_CACHE:=/var/cache/hansa-tests}"

# install_debian PACKAGE...: installs the missing packages without starting their daemons.
install_debian() (
    missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || exit 0

    mkdir -p "$HANSA_CACHE"
    exec 9>"$HANSA_CACHE/apt.lock"
    flock 9
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    # Unlike `install`, `update` cannot wait for another apt to finish.
    for _ in 1 2 3 4 5 6; do
        apt-get -qq update && break
        sleep 10
    done
    echo "installing ${missing[*]}" >&2
    # Pass every PACKAGE, or apt may remove an installed one to resolve a conflict.
    DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=600 \
        install --no-install-recommends "$@" >/dev/null
)

# use_pypi NAME REQUIREMENT...: prepends a virtual environment with each REQUIREMENT to PATH.
use_pypi() {
    local venv=$HANSA_CACHE/venv-$1
    shift
    if [ "$(cat "$venv/requirements" 2>/dev/null)" != "$*" ]; then
        install_debian python3-venv
        echo "installing $*" >&2
        /usr/bin/python3 -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
        echo "$*" >"$venv/requirements"
    fi
    PATH=$venv/bin:$PATH
}

# use_npm NAME PACKAGE@VERSION...: installs the packages, and adds them to PATH and NODE_PATH.
use_npm() {
    local prefix=$HANSA_CACHE/npm-$1
    shift
    if [ "$(cat "$prefix/requirements" 2>/dev/null)" != "$*" ]; then
        echo "installing $*" >&2
        rm -rf "$prefix"
        mkdir -p "$prefix"
        npm install --prefix "$prefix" --loglevel error --ignore-scripts --no-audit --no-fund \
            --save-exact "$@" >/dev/null
        echo "$*" >"$prefix/requirements"
    fi
    PATH=$prefix/node_modules/.bin:$PATH
    export NODE_PATH=$prefix/node_modules
}

# use_release COMMIT DIRECTORY: installs COMMIT's `hansa` in DIRECTORY and sets HANSA_RELEASE_BIN.
use_release() {
    local cache_directory=$HANSA_CACHE/release-$1
    [ -x "$cache_directory/hansa" ] || build_release "$1" "$cache_directory"
    install -D -t "$2" "$cache_directory/hansa"
    export HANSA_RELEASE_BIN=$2/hansa
    "$HANSA_RELEASE_BIN" links "$2" >/dev/null
}

# build_release COMMIT DIRECTORY: builds `hansa` from the repository's history.
build_release() (
    echo "building $1" >&2
    source_directory=$(mktemp -d)
    trap 'rm -rf "$source_directory"' EXIT
    git archive "$1" | tar -x -C "$source_directory"
    cd "$source_directory" || exit
    # An old release may have warnings with this compiler, so print the log only on failure.
    CARGO_INCREMENTAL=0 cargo build --locked --bin hansa --target-dir target 2>log ||
        { cat log >&2 && exit 1; }
    install -D target/debug/hansa "$2/hansa.partial"
    mv "$2/hansa.partial" "$2/hansa"
)
