"""Names that Hetu has and hetu_bn lacks, so that using one says what is missing."""

import difflib
import re
import sys

from hetu_bn.core.errors import UnsupportedNameError

_ALL_REDUCE = 'train data-parallel with Executor(..., comm_mode="AllReduce")'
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
        r"csrm[mv]_op|sparse_\w+|IndexedSlices|ND_Sparse_Array|GNNDataLoaderOp|distgcn_15d_op",
        "sparse ops",
        "use dense arrays",
    ),
    (
        r"\w*embedding\w*_op|\w+Embedding\w*|\w+_hash_op|(de)?quantize_op",
        "hashed, quantized or compressed embeddings",
        "use embedding_lookup_op or layers.Embedding",
    ),
    (
        r"\w+Gate|(MoE|Hash|KTop1|SAM)Layer|Expert|\w*layout_transform\w*_op",
        "mixtures of experts",
        _OWN_OP,
    ),
    (r"\w+_grad(ient)?(_of_\w+)?_op", "gradient ops other than batch norm's", "use ht.gradients"),
    (r"data(h2d|d2h)_op", "explicit copies", "give nodes a ctx, and copies are inserted"),
    (r"(Hetu|NCCL)Profiler|HetuSimulator", "Hetu's profilers", "use ht.debug.profile"),
    (r"HetuConfig", "hand-made configs", "pass keywords to Executor, or another executor's config"),
    (r"\w*Tokenizer", "tokenizers", "turn text into indices with another library"),
    (r"softmax_func", "this NumPy function", "use softmax_op"),
]


def missing_attribute(module: str, name: str) -> AttributeError:
    """The error for a name that `module` lacks. Any `*_op` may be one of Hetu's."""
    plain = f"module {module!r} has no attribute {name!r}"
    pointer = "docs/migrating.md lists the differences from Hetu."
    for pattern, feature, advice in _FEATURES:
        if re.fullmatch(pattern, name):
            problem = f"{module}.{name}: hetu_bn does not support {feature}; {advice}."
            return UnsupportedNameError(f"{problem} {pointer}")
    if not name.endswith("_op"):
        return AttributeError(plain)
    similar = difflib.get_close_matches(name, sys.modules[module].__all__, 1, cutoff=0.85)
    guess = f" Did you mean {similar[0]}?" if similar else ""
    return UnsupportedNameError(f"{plain}.{guess} If it is an op of Hetu's, {_OWN_OP}. {pointer}")
