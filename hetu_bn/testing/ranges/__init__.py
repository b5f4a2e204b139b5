"""The conformance table: for each op, a range for every argument."""

import re

from hetu_bn.testing.ranges import elementwise, layers, spellings, tensors, updates, windows

CASES = {
    name: case
    for module in (elementwise, tensors, windows, layers, spellings, updates)
    for name, case in module.CASES.items()
}
# Some cases get fewer sizes and combinations: they take long, and other cases try their steps too.
_LONG = r"running_statistics|autocast|reduce_mul|group_norm|fused_batch_norm|update_(?!sgd$|rows)"
_LONG += r"|batch_norm_(saved|in_place|folded|ghost)|conv_transpose|resize"
# Others get more: they are quick, and a device has many paths for them.
_QUICK = r"matmul|batch_matmul|linear|softmax"
SHARES = {
    name: share
    for share, pattern in [(0.3, _LONG), (5, _QUICK)]
    for name in CASES
    if re.match(pattern, name)
}
