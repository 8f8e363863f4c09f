# Sourced by scripts/demo and scripts/test: makes .venv, installs tilepipe into it, and activates it.

# The CUDA extra that suits this machine's driver; nothing if it has no GPU.
cuda_extra() {
  command -v nvidia-smi >/dev/null || return 0
  local driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
  driver=${driver%%.*}
  [[ $driver =~ ^[0-9]+$ ]] || return 0
  if ((driver >= 580)); then echo cuda13; else echo cuda12; fi
}

# install ROOT [EXTRAS]
install() {
  local root=$1 extras=${2:+[$2]} python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "tilepipe needs Python 3.11 or newer; name one, as in: PYTHON=python3.12 $0" >&2
    exit 2
  fi
  [[ -x $root/.venv/bin/pip ]] || "$python" -m venv "$root/.venv"
  echo "installing tilepipe$extras into $root/.venv" >&2
  "$root/.venv/bin/python" -m pip install --quiet --editable "$root$extras"
  export PATH="$root/.venv/bin:$PATH"
}
