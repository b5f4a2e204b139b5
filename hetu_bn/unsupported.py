"""Names that Hetu has and hetu_bn lacks, so that using one says what is missing."""

import re

from hetu_bn.errors import UnsupportedError

_ALL_REDUCE = 'train data-parallel with Executor(..., comm_mode="AllReduce")'
_DENSE = "use dense arrays; matmul_op(one_hot_op(ids, n), table) looks up rows"
_OWN_OP = "compose it from other ops, or subclass ht.Op"

# A pattern of names, the feature that they belong to, and what to do instead.
_FEATURES = [
    (
        r"parameterServer\w+|(scheduler|server|worker)_(init|finish)|get_worker_communicate",
        "parameter servers",
        _ALL_REDUCE,
    ),
    (r"pipeline_\w+_op|dispatch", "pipeline and model parallelism", _ALL_REDUCE),
    (
        r"\w+Communicate(p2p)?_op|h?alltoall_op|wrapped_mpi_nccl_init|new_group_comm|r[cg]pu"
        r"|DistConfig",
        "explicit communication and remote devices",
        _ALL_REDUCE,
    ),
    (
        r"csrm[mv]_op|sparse_\w+|\w*embedding\w*_op|\w*Embedding|IndexedSlices|ND_Sparse_Array"
        r"|GNNDataLoaderOp|distgcn_15d_op",
        "sparse ops and embeddings",
        _DENSE,
    ),
    (r"\w+Gate|MoELayer|Expert|\w*layout_transform\w*_op", "mixtures of experts", _OWN_OP),
    (r"\w+_grad(ient)?(_of_\w+)?_op", "gradient ops other than batch norm's", "use ht.gradients"),
    (r"data(h2d|d2h)_op", "explicit copies", "give nodes a ctx, and copies are inserted"),
    (r"(Hetu|NCCL)Profiler|HetuSimulator", "Hetu's profilers", "use ht.debug.profile"),
    (r"HetuConfig", "hand-made configs", "pass keywords to Executor, or another executor's config"),
    (
        r"(argmax_partial|(binary)?crossentropy|crossentropy_sparse|broadcast_shape|conv2d_reducesum"
        r"|cumsum_with_bias|indexing|mask|matrix_dot|min_dist|nll_loss|(de)?quantize|reduce_min"
        r"|reduce_mul|reducesumaxiszero|reshape_to|scatter(1d)?|sign|split|tile|topk_idx|topk_val"
        r"|where_const|\w+_sample|\w+_hash)_op",
        "this op",
        _OWN_OP,
    ),
    (
        r"LayerNorm|MultiHeadAttention|Mish|Slice|SumLayers|Concatenate(Layers)?|BCE\w*Loss"
        r"|SoftmaxCrossEntropyLoss",
        "this layer",
        "call the ops in a function of your own, which Sequence also takes",
    ),
]


class UnsupportedNameError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers False."""


def missing_attribute(module: str, name: str) -> AttributeError:
    for pattern, feature, advice in _FEATURES:
        if re.fullmatch(pattern, name):
            return UnsupportedNameError(
                f"{module}.{name}: hetu_bn does not support {feature}; {advice}. "
                "docs/migrating.md lists the differences from Hetu."
            )
    return AttributeError(f"module {module!r} has no attribute {name!r}")
