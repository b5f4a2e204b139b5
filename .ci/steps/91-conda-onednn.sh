# The CPU tests again, in the conda environment, whose oneDNN is a much later release than PyPI's.
if ! command -v micromamba >/dev/null; then
  echo "micromamba is needed: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 1
fi
micromamba create --yes --quiet --prefix "$CI_TMP/conda" --file environment.yml python=3.11
python="$CI_TMP/conda/bin/python"
"$python" -m pip install --quiet pytest pytest-timeout scikit-learn tqdm
"$python" -c 'from cpu_links.onednn import library; print(library.version()); assert library.version() > (3, 2, 99)'
"$python" -m pytest -q -m "not slow" tests/backends tests/ops/norm/test_batch_norm_*.py \
  tests/*/test_{ops,graph,executor,planner,robustness,examples}.py
