"""The examples in Hetu's style, and what a script hears when it uses a feature that we lack."""

import pickle
import re

import hetu_train
import numpy as np
import pytest
from hetu_models import MODELS

import hetu_bn as ht


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """The files that `mnist` and `cifar10` look for, with a noisy pattern for each class."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HETU_BN_OFFLINE", "1")
    rng, labels = np.random.default_rng(0), np.arange(16) % 4
    pixels = (rng.uniform(0, 200, (4, 3072))[labels] + rng.uniform(0, 50, (16, 3072))).astype("u1")
    (tmp_path / "mnist.pkl.gz").write_bytes(pickle.dumps([(pixels[:, :784], labels)] * 3))
    folder = tmp_path / "CIFAR_10" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels}))


@pytest.mark.parametrize(
    "model, dataset", [*((model, "mnist") for model in MODELS), ("resnet", "cifar10")]
)
@pytest.mark.slow
def test_each_family_learns_with_its_heavy_ops_on_fast_back_ends(model, dataset, pictures, capsys):
    arguments = f"--model {model} --dataset {dataset} --batch-size 16 --samples 16 --num-epochs 8"
    executor = hetu_train.main(arguments.split())
    printed = capsys.readouterr().out
    train, valid = (
        [float(loss) for loss in re.findall(rf"{name}: loss (\S+),", printed)]
        for name in ("train", "validate")
    )
    assert train[-1] < 0.8 * train[0]
    assert len(set(valid)) == 8 and np.isfinite(valid).all()
    for name in ("train", "validate"):
        steps = executor.plan(name).steps
        heavy = {step.backend for step in steps if re.search("Conv|MatMul|Pool", step.op_type)}
        assert heavy and heavy <= {"numba", "onednn"}


def test_results_add_up_and_print_as_in_hetu():
    executor = ht.Executor([ht.reduce_mean_op(ht.Variable("w", [1.0, 2.0]), [0])])
    total = 0
    total += executor.run()[0].asnumpy()
    total += executor.run(convert_to_numpy_ret_vals=True)[0]
    total /= 2
    assert "%f" % total == "1.500000"  # noqa: UP031


def test_weights_that_hetu_pickled(tmp_path):
    saved = {"state_dict": {"batchnorm_bias": np.array([1.0, 2.0])}, "seed": (1, 0)}
    (tmp_path / "hetu.pkl").write_bytes(pickle.dumps(saved, protocol=4))
    executor = ht.Executor([ht.layers.BatchNorm(2)(ht.placeholder_op("x"))])
    executor.load_dict(ht.data.read_pickle(tmp_path / "hetu.pkl")["state_dict"], strict=False)
    assert executor.state_dict()["batchnorm_bias"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "module, name, feature",
    [
        (ht, "worker_init", "parameter servers"),
        (ht, "parameterServerCommunicate_op", "parameter servers"),
        (ht, "pipeline_send_op", "pipeline"),
        (ht, "allreduceCommunicate_op", "explicit communication"),
        (ht, "csrmm_op", "sparse ops"),
        (ht, "quantized_embedding_lookup_op", "hashed, quantized or compressed"),
        (ht, "conv2d_gradient_of_data_op", "gradient ops"),
        (ht, "BertTokenizer", "tokenizers"),
        (ht.layers, "OptEmbeddingAfterRowPruning", "hashed, quantized or compressed"),
        (ht.layers, "TopKGate", "mixtures of experts"),
        (ht.layers, "HashLayer", "mixtures of experts"),
    ],
)
def test_a_feature_that_we_lack_says_so(module, name, feature):
    with pytest.raises(ht.UnsupportedError, match=f"{name}: hetu_bn does not support {feature}"):
        getattr(module, name)
    assert not hasattr(module, name)


def test_a_misspelling_is_not_taken_for_a_missing_feature():
    with pytest.raises(AttributeError, match="no attribute 'rellu_op'. Did you mean relu_op"):
        _ = ht.rellu_op
    with pytest.raises(AttributeError, match="no attribute 'Exector'$"):
        _ = ht.Exector


@pytest.mark.parametrize("name", ["topk_val_op", "unique_indices_op", "gumbel_sample_op"])
def test_any_missing_op_is_unsupported(name):
    with pytest.raises(ht.UnsupportedError, match=f"{name}.*subclass ht.Op"):
        getattr(ht, name)
    assert not hasattr(ht, name)


def test_a_subexecutor_sets_the_mode_of_its_name():
    x = ht.placeholder_op("x")
    y = ht.batch_normalization_op(x, None, None, eps=1e-12)
    executor, feeds = ht.Executor({"a": [y], "b": [y, *ht.gradients(y, [x])]}), {x: [[1], [5]]}
    assert [each.inference for each in executor.subexecutor.values()] == [True, False]
    assert executor.run("a", None, feeds, True)[0].ravel().tolist() == [1, 5]
    executor.subexecutor["a"].inference, executor.subexecutor["b"].inference = False, True
    assert executor.run("b", None, feeds, True)[0].ravel().tolist() == [1, 5]
    assert executor.run("a", None, feeds, True, True)[0].ravel().tolist() == [1, 5]
    assert executor.run("a", None, feeds, True)[0].ravel().tolist() == [-1, 1]
    assert executor.plan("a", {x: (3, 1)}).training
    executor.subexecutor["a"].inference = None
    assert not executor.plan("a", {x: (3, 1)}).training


def test_keywords_that_scripts_always_pass_do_nothing(tmp_path):
    keywords = {
        "bsp": -1,
        "cstable_policy": "LRU",
        "cache_bound": 100,
        "log_path": tmp_path / "log",
    }
    assert float(ht.Executor([ht.Variable("w", [2.0])], **keywords).run()[0]) == 2
    assert not list(tmp_path.iterdir())
