#!/usr/bin/env bash
# Puts redis-server, hiredis and OpenSSL under the folder $1, for the tests. Needs no root.
# $2 may name the source: system, conda-forge or debian. By default it is the first that is at hand.
set -euo pipefail
prefix=$(mkdir -p "$1" && cd "$1" && pwd)
source=${2:-}

if [[ -z $source ]]; then
  if command -v redis-server >/dev/null &&
    ${CXX:-c++} -E -x c++ - -include hiredis/hiredis.h -include openssl/ssl.h </dev/null &>/dev/null; then
    source=system
  elif command -v micromamba >/dev/null; then
    source=conda-forge
  elif command -v apt-get >/dev/null; then
    source=debian
  fi
fi

case $source in
  system)
    mkdir -p "$prefix/bin"
    ln -sf "$(command -v redis-server)" "$prefix/bin/redis-server"
    ;;
  conda-forge)
    rmdir "$prefix" 2>/dev/null || true
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      redis-server libhiredis openssl
    ;;
  debian)
    # Unpacks the packages, with lists of its own, and installs nothing.
    work=$prefix/debian
    mkdir -p "$work"/{lists,cache/archives}/partial "$prefix"/{bin,lib}
    apt=(apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache"
      -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
      redis-tools libhiredis-dev '^libhiredis[0-9.]+$' libssl-dev '^libssl3(t64)?$'
    for package in "$work"/cache/archives/*.deb; do dpkg --extract "$package" "$work"; done
    cp "$work"/usr/include/*-linux-*/openssl/* "$work/usr/include/openssl"
    ln -sfn "$work/usr/include" "$prefix/include"
    ln -sf "$work"/usr/lib/*-linux-*/*.so* "$prefix/lib"
    # One program is the server or a checker, by the name that it is called by.
    ln -sf redis-check-rdb "$work/usr/bin/redis-server"
    for program in redis-server redis-cli; do
      printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
        "$prefix/lib" "$work/usr/bin/$program" >"$prefix/bin/$program"
      chmod +x "$prefix/bin/$program"
    done
    ;;
  *)
    echo "The tests need redis-server, hiredis and OpenSSL. Install them, or install micromamba." >&2
    exit 1
    ;;
esac
"$prefix/bin/redis-server" --version
