# The kernels' tests on 64-bit Arm, under emulation: Debian's Python, the wheels that pip picks for
# that platform, and neither oneDNN nor OpenMP.
if ! command -v qemu-aarch64-static >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-user-static >/dev/null
fi
arm="$CI_TMP/arm"
mkdir -p "$arm"/{apt/lists/partial,apt/archives/partial,root}
touch "$arm/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
  -o Dir::State="$arm/apt" -o Dir::State::status="$arm/apt/status" -o Dir::Cache="$arm/apt")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6 >/dev/null
for package in "$arm"/apt/archives/*.deb; do dpkg --extract "$package" "$arm/root"; done
python=(qemu-aarch64-static -cpu neoverse-n1 -L "$arm/root" "$arm/root/usr/bin/python3")

.venv/bin/python - >"$arm/requirements.txt" <<'PYTHON'
import tomllib

from packaging.requirements import Requirement

with open("pyproject.toml", "rb") as file:
    for needed in map(Requirement, tomllib.load(file)["project"]["dependencies"]):
        if not needed.marker or needed.marker.evaluate({"platform_machine": "aarch64"}):
            print(needed)
PYTHON
.venv/bin/python -m pip install --quiet --target "$arm/packages" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  --python-version "$("${python[@]}" -c 'import platform; print(platform.python_version())')" \
  --requirement "$arm/requirements.txt" pytest pytest-timeout

export PYTHONPATH="$arm/packages" NUMBA_CACHE_DIR="$arm/kernels"
tests=("${python[@]}" -m pytest -q -p no:cacheprovider -m "not slow")
# In two processes, since compiling takes most of the time.
"${tests[@]}" tests/backends/test_{any_team,scheduler,other_platforms}.py &
"${tests[@]}" tests/backends/test_{own_kernels,direct_convolution}.py tests/kernels/test_functions.py
wait $!
