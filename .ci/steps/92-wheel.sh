# A training step from the built wheel, outside the checkout, with only what the wheel asks for.
mkdir "$CI_TMP/source"
git ls-files -z | xargs -0 cp --parents --target-directory "$CI_TMP/source"
.venv/bin/python -m build --outdir "$CI_TMP/dist" "$CI_TMP/source" >/dev/null
python3 -m venv "$CI_TMP/wheel"
"$CI_TMP/wheel/bin/python" -m pip install --quiet "$CI_TMP"/dist/*.whl
cp examples/resnet.py "$CI_TMP"
cd "$CI_TMP"
wheel/bin/python -W error::RuntimeWarning - <<'PYTHON'
import numpy as np
from resnet import resnet

import hetu_bn as ht

assert "site-packages" in ht.__file__
x, y = ht.placeholder_op("x"), ht.placeholder_op("y")
loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(resnet(x, blocks=1), y), [0])
executor = ht.Executor([loss, ht.optim.MomentumOptimizer().minimize(loss)], seed=0)
feeds = {x: np.random.default_rng(0).normal(size=(16, 3, 16, 16)), y: np.arange(16) % 10}
first, second = (float(executor.run(feed_dict=feeds)[0]) for _ in range(2))
assert second < first
assert {step.backend for step in executor.plan().steps} == {"numba"}
ht.Executor([loss], backends=["onednn"])  # which came with the wheel
print(f"from the wheel: loss {first:.3f}, then {second:.3f}")
PYTHON
