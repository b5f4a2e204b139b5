"""The conformance table: for each op, a range for every argument."""

from hetu_bn.testing.ranges import elementwise, layers, spellings, tensors, updates, windows

CASES = {
    name: case
    for module in (elementwise, tensors, windows, layers, spellings, updates)
    for name, case in module.CASES.items()
}
# These take long, and mostly hold steps that other cases try in full. They get a share of draws.
EFFORTS = {
    name: 0.3
    for name in CASES
    if name.startswith(("running_statistics", "autocast", "update_network", "reduce_mul"))
    or name.endswith(("_saved", "_in_place", "_folded", "_ghost"))
}
# These are quick, and a device has many paths for them.
EFFORTS |= {name: 3 for name in CASES if name.endswith(("matmul", "linear", "softmax"))}
