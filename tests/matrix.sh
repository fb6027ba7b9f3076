#!/usr/bin/env bash
# Runs the tests on one built wheel beside each TensorFlow that is named, as in tensorflow-cpu==2.20.
# Environments stay in build/matrix for the next run. PYTEST_ADDOPTS passes options to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
wheel=$(realpath "$1")
shift
root=$PWD/build/matrix
uv=${UV:-uv}
# Some tests start pytest themselves, which must not inherit a selection.
eval "options=(${PYTEST_ADDOPTS:-})"
unset PYTEST_ADDOPTS
# Everything that the wheel and the tests need, but TensorFlow.
mapfile -t needs < <("${PYTHON:-python3}" -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
names = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
print(*(name for name in names if not name.startswith(("tensorflow", "ruff", "mypy"))), sep="\n")')
mapfile -t serving < <("${PYTHON:-python3}" -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["serve"], sep="\n")')

# A copy without the package's source, so that only the wheel can be imported.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r tests examples docs README.md pyproject.toml "$work"

results=()
for tensorflow in "$@"; do
  venv=$root/${tensorflow/==/-}
  [[ -d $venv ]] || "$uv" venv -q --python "${PYTHON:-python3}" "$venv"
  beside=()
  # Later versions of Keras need NumPy 2, which TensorFlow 2.16 cannot use.
  [[ $tensorflow != *2.16 ]] || beside=(tensorflow-io "keras<3.9")
  # The server's client package would bring `tensorflow`, of 2.21 or later, beside any other build.
  [[ $tensorflow != tensorflow==2.2[1-9] ]] || beside=("${serving[@]}")
  "$uv" pip install -q --python "$venv" --compile-bytecode "$tensorflow.*" "${beside[@]}" "${needs[@]}"
  "$uv" pip install -q --python "$venv" --no-deps --reinstall "$wheel"
  if (cd "$work" && "$venv/bin/pytest" -q -n 2 --dist loadfile -m "not slow and not wheel" "${options[@]}"); then
    results+=("$tensorflow passed")
  else
    results+=("$tensorflow FAILED")
  fi
done
printf '%s\n' "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
