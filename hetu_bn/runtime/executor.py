"""The Executor: named lists of nodes over one set of variables."""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from hetu_bn import random
from hetu_bn.backends import registry
from hetu_bn.backends.steps import Options, Value
from hetu_bn.backends.threads import usable_threads
from hetu_bn.core.devices import open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import GraphError, GraphTypeError, UnsupportedError
from hetu_bn.core.files import PathLike
from hetu_bn.core.placement import HOST, Context, Ctx, as_context, device_of, get_current_context
from hetu_bn.core.shapes import Shape
from hetu_bn.dist.strategy import DataParallel, asks_for_ranks
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import Draw, DrawnOp, VariableOp, as_shape, parameters
from hetu_bn.ndarray import NDArray, as_result
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.planner.mode import is_training
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime import feeds as feeding
from hetu_bn.runtime import numerics, resume
from hetu_bn.runtime.bound_plan import Observer
from hetu_bn.runtime.cache import Cache
from hetu_bn.runtime.dataloader import draw_batches
from hetu_bn.runtime.prefetch import Prefetcher
from hetu_bn.runtime.replica import Replica
from hetu_bn.runtime.runner import PLAN_LIMIT, Runner
from hetu_bn.runtime.store import VariableStore

# Hetu's scripts always pass these. Without a parameter server they do nothing, there as here.
_HETU_IDLE = ("bsp", "cache_bound", "cstable_policy", "log_path")
# Other keywords of Hetu's executor, by the feature that they belong to.
_HETU_ONLY = {
    "parameter server": "prefetch use_sparse_pull",
    "pipeline parallelism": "gpipe layer_indices pipedream pipeline use_preduce",
    "run logger": "logger project run_id run_name timing",
    "manual scheduling": "dynamic_memory enable_lazy overlap use_nccl_collectives",
}


@dataclass(frozen=True)
class Config:
    """What executors share when one is given another's `config`."""

    context: Context
    store: VariableStore
    replica: Replica | None = None

    @property
    def nrank(self) -> int | None:
        """The number of ranks in the data-parallel job, or None outside one."""
        return None if self.replica is None else self.replica.world.size


class SubExecutor:
    """One named list of nodes, as `executor.subexecutor[name]` gives it."""

    def __init__(self, nodes: tuple[Op, ...]) -> None:
        self._nodes = nodes
        self._inference: bool | None = None

    @property
    def inference(self) -> bool:
        """The mode of this name's runs, where `run` is given none.

        Until it is set, and again once it is set to None, the nodes decide: see docs/api.md.
        """
        return not is_training(topo_sort(self._nodes), self._inference)

    @inference.setter
    def inference(self, mode: bool | None) -> None:
        self._inference = None if mode is None else bool(mode)


class Executor:
    """Runs a graph, and holds the values of its variables.

    Args:
        eval_node_dict: The nodes to compute: a list, whose name is "default", or a dict of named
            lists such as `{"train": [loss, update], "test": [logits]}`. All share the variables.
        config: Another executor's `config`, to share that executor's variables.
        ctx: The device for nodes that name none. By default that of `config`, else that of the
            enclosing `ht.context`, else the CPU.
        seed: Fixes the initial values, dropout and shuffling.
        comm_mode: "AllReduce" trains data-parallel over the ranks of an MPI job.
        dist_strategy: `ht.dist.DataParallel()` does the same.
        backends: The names of the back ends to try for each step, in order. NumPy comes last.
        optimize: False turns off fusion, folding and the reuse of memory, for debugging.
        num_threads: The most CPU threads to use. By default, one for each physical core that the
            process may use, or what OMP_NUM_THREADS says.
        check_numerics: Raise `NumericsError` at the first step that meets NaN or infinity.
        allow_tf32: Let a GPU round float32 operands to TF32 in convolutions and matmuls.
        **hetu_only: Hetu's `bsp`, `cache_bound`, `cstable_policy` and `log_path` do nothing. Its
            other keywords raise `UnsupportedError` unless they are None or False.

    Attributes:
        config: What another executor needs to share these variables.
        ctx: The default device.
        param_nodes: The trainable variables.
        topo_order: Every node of the lists, each after its inputs.
        subexecutor: For each name, an object whose `inference` sets that name's default mode.
        rank: This process's number in a data-parallel job, or None outside one.
        local_rank: The same among the processes on this machine.

    Example:
        >>> x, w = ht.placeholder_op("x"), ht.Variable("w", [1.0, 2.0])
        >>> executor = ht.Executor([x * w])
        >>> (y,) = executor.run(feed_dict={x: [3, 4]})
        >>> y.asnumpy().tolist()
        [3.0, 8.0]
    """

    def __init__(
        self,
        eval_node_dict: Sequence[Op] | Mapping[str, Sequence[Op]],
        config: Config | None = None,
        *,
        ctx: Ctx = None,
        seed: int | None = None,
        comm_mode: str | None = None,
        dist_strategy: DataParallel | None = None,
        backends: Sequence[str] | None = None,
        optimize: bool = True,
        num_threads: int | None = None,
        check_numerics: bool = False,
        allow_tf32: bool = False,
        **hetu_only: object,
    ) -> None:
        _refuse(hetu_only)
        distributed = asks_for_ranks(comm_mode, dist_strategy)
        groups = (
            eval_node_dict if isinstance(eval_node_dict, Mapping) else {"default": eval_node_dict}
        )
        self._groups = {name: tuple(as_nodes(nodes, f"{name!r}")) for name, nodes in groups.items()}
        self.subexecutor = {name: SubExecutor(nodes) for name, nodes in self._groups.items()}
        self.topo_order = topo_sort(node for nodes in self._groups.values() for node in nodes)
        self.param_nodes = parameters(self.topo_order)
        if config is not None and not isinstance(config, Config):
            raise bad_argument("config", "another executor's config", config, wrong_type=True)
        default = config.context if config else get_current_context() or HOST
        self.ctx = as_context(ctx or default)
        self.rank: int | None = None
        self.local_rank: int | None = None

        devices = {device_of(node.ctx or self.ctx) for node in self.topo_order} | {self.ctx}
        for device in devices:
            open_device(device)
        if backends is None:
            registry.warn_about_missing({device.kind for device in devices})
        names = tuple(registry.DEFAULTS) if backends is None else registry.named_backends(backends)
        wanted = None if num_threads is None else integer("num_threads", num_threads, 1)
        threads = usable_threads(wanted)
        options = Options(device_of(self.ctx), names, threads, bool(optimize), bool(allow_tf32))

        self.config = config or Config(
            self.ctx, VariableStore(self.ctx, random.executor_seed(seed))
        )
        self._store = self.config.store
        self._names = Names(self.topo_order, self._store.names)
        if distributed and self.config.replica is None:
            with self._store.lock:
                self.config = Config(self.config.context, self._store, Replica(self._store))
        self._replica = replica = self.config.replica
        if replica is not None:
            self.rank, self.local_rank = replica.world.rank, replica.world.local_rank
            options = replica.options(options, threads_given=wanted is not None)
        self._share = options.rank, options.ranks  # of each loader's data
        self._runner = Runner(self._store, options)
        self._variables: dict[VariableOp, None] = {}
        limit = PLAN_LIMIT + len(self._groups)
        self._inputs: Cache[feeding.Inputs] = Cache(lambda entries: len(entries) > limit)
        self._positions = dict.fromkeys(self._groups, 0)  # batches that each name has taken
        self._batches = Prefetcher()
        self._latest: dict[str, Plan] = {}
        self._guard = numerics.NumericsCheck(self._store) if check_numerics else None
        self._observer: Observer | None = self._guard
        with self._store.lock, self._names.in_use():
            self._declare(self.topo_order)
            if replica is not None and distributed:
                replica.synchronize(self.topo_order, self._groups)
            elif replica is not None:
                replica.synchronize_if_training(self.topo_order)

    def run(
        self,
        name: str = "default",
        eval_node_list: Sequence[Op] | None = None,
        feed_dict: Mapping[Op, Any] | None = None,
        convert_to_numpy_ret_vals: bool = False,
        inference: bool | None = None,
    ) -> list[Any]:
        """Computes one list of nodes, and applies its updates to the variables.

        The first run with new feed shapes makes a plan, which later runs reuse. A run that raises
        changes no variable.

        Args:
            name: The list to run.
            eval_node_list: Nodes to compute in place of that list's own.
            feed_dict: An array for each placeholder that the nodes read, by node. It is cast
                to the placeholder's type, which must hold its values, up to a float's rounding.
            convert_to_numpy_ret_vals: Return NumPy arrays in place of NDArrays.
            inference: True makes batch norm use its running statistics and turns dropout off;
                False is training mode. None leaves it to `subexecutor[name].inference`.

        Returns:
            A value for each node, in order, and None for an optimizer. Later runs do not change
            these arrays.
        """
        plan, arrays = self._run(name, eval_node_list, feed_dict, inference, self._observer)
        wrap = _as_numpy if convert_to_numpy_ret_vals else _as_ndarray
        return [
            value and wrap(value, array) for value, array in zip(plan.results, arrays, strict=True)
        ]

    def plan(
        self, name: str = "default", feed_shapes: Mapping[Op, Sequence[int]] | None = None
    ) -> Plan:
        """Returns the steps that a run of this name takes. Print it to see them as a table.

        `feed_shapes` gives a shape for each placeholder that has no fixed one. Without it, this
        is the plan of the name's latest run, if there was one. Nothing is computed.
        """
        fetches = self._fetches(name, None)
        self._batches.wait((), self._draw(name))  # only one thread may read the data at a time
        with self._store.lock, self._names.in_use():
            if feed_shapes is None and name in self._latest:
                return self._latest[name]
            given = feeding.require_slots({} if feed_shapes is None else feed_shapes)
            shapes: dict[Op, Shape] = {}
            inputs, draw = self._inputs_of(fetches), self._draw(name)
            batches = draw_batches([node for node in inputs.loaders if node not in given], draw)
            for node in inputs.slots:
                if node in given:
                    shapes[node] = as_shape(given[node])
                elif isinstance(node, DrawnOp):
                    shapes[node] = (batches[node] if node in batches else node.draw(draw)).shape
                elif node.shape is not None and None not in node.shape:
                    shapes[node] = as_shape(node.shape)
            return self._runner.plan(fetches, shapes, self.subexecutor[name]._inference)

    def get_batch_num(self, name: str = "default") -> int | None:
        """The number of batches in one pass over this name's loaders, or None without any."""
        with self._store.lock:
            loaders = self._inputs_of(self._fetches(name, None)).loaders
            counts = {node: node.batch_count(self._draw(name)) for node in loaders}
        if len(set(counts.values())) > 1:
            raise GraphError(
                f"the loaders of {name!r} must have equally many batches, got {counts}"
            )
        return next(iter(counts.values()), None)

    def state_dict(self) -> dict[str, Array]:
        """Returns NumPy copies of the weights, running statistics and optimizer slots, by name."""
        with self._store.lock:
            return self._store.read(self._visible_variables())

    def load_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Sets variables from arrays by name, as `state_dict` gives them.

        Args:
            state_dict: The new values. Each is cast to its variable's type, which must hold it.
            strict: False passes over missing and unknown names, and warns if no name matches.

        Raises:
            StateError: It lists every name or value that does not fit. Nothing was loaded.
        """
        if not isinstance(state_dict, Mapping):
            raise GraphTypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
        with self._store.lock:
            self._store.write(self._visible_variables(), state_dict, strict)

    def save(
        self,
        path: PathLike | None = None,
        file_name: str | None = None,
        *,
        metadata: Any = None,
        file_path: PathLike | None = None,
    ) -> None:
        """Writes a checkpoint: the variables, and all else that `load` needs to resume exactly.

        The file appears whole or not at all. In a data-parallel job, only rank 0 writes; part way
        through an accumulation of gradients, all ranks must call this.

        Args:
            path: The file. Its directory is made if need be.
            file_name: With this, `path` is the directory, as in Hetu.
            metadata: Your own state, such as `{"epoch": 3}`, for `load` to return. It must fit in
                JSON, so keys are strings, and a tuple comes back as a list. A result with one
                element is stored as a number.
            file_path: Hetu's name for `path`.
        """
        file = resume.checkpoint_path(path, file_path, file_name)
        with self._store.lock:
            resume.save(self._state(), file, metadata)

    def load(
        self,
        path: PathLike | None = None,
        file_name: str | None = None,
        *,
        file_path: PathLike | None = None,
    ) -> Any:
        """Restores a checkpoint, and returns its `metadata`, or None. Name the file as for `save`.

        Raises:
            CheckpointError: The file is damaged, or is not a checkpoint. Nothing was loaded.
            StateError: It was saved from another graph or optimizer. Nothing was loaded.
            MemoryError: There is no room for a copy of the state. Nothing was loaded.
        """
        file = resume.checkpoint_path(path, file_path, file_name)
        with self._store.lock, self._replica.loading() if self._replica else nullcontext():
            return resume.load(self._state(), file)

    def __repr__(self) -> str:
        def brief(nodes: Sequence[Op]) -> str:
            return ", ".join(self._names[n] for n in nodes[:6]) + (", ..." if nodes[6:] else "")

        options = self._runner.options
        lists = (f"{name!r}: [{brief(nodes)}]" for name, nodes in self._groups.items())
        settings = {
            "ctx": self.ctx,
            "seed": self._store.seed,
            "comm_mode": self._replica and "AllReduce",
            "backends": list(options.backends),
            "optimize": options.optimize,
            "num_threads": options.threads,
            "check_numerics": self._guard is not None,
            "allow_tf32": options.allow_tf32,
        }
        lines = [f"{{{', '.join(lists)}}}", *(f"{k}={v!r}" for k, v in settings.items())]
        return "Executor(\n" + "".join(f"  {line},\n" for line in lines) + ")"

    def _state(self) -> resume.ExecutorState:
        world = None if self._replica is None else self._replica.world
        return resume.ExecutorState(
            self._store, self._variables, self._groups, self._positions, world
        )

    def _run(
        self,
        name: str,
        eval_node_list: Sequence[Op] | None,
        feed_dict: Mapping[Op, Any] | None,
        inference: bool | None,
        observer: Observer | None = None,
        commit: bool = True,
    ) -> tuple[Plan, list[Any]]:
        fetches = self._fetches(name, eval_node_list)
        given = {} if feed_dict is None else feeding.require_slots(feed_dict)
        mode = self.subexecutor[name]._inference if inference is None else bool(inference)
        with self._store.lock:
            inputs = self._inputs_of(fetches)
        loaders = tuple(node for node in inputs.loaders if node not in given)
        if loaders:
            # Without the lock, which a data set needs if it forks or runs an executor.
            self._batches.wait(loaders, self._draw(name))
        with self._store.lock, self._names.in_use():
            draw, advance = self._draw(name), []
            if loaders:
                given = {**given, **self._batches.take(loaders, draw)}
                advance = [
                    functools.partial(operator.setitem, self._positions, name, draw.position + 1)
                ]
            feeds = inputs.gather(given, draw)
            try:
                plan, arrays = self._runner.run(
                    fetches, feeds, mode, observer, advance if commit else None
                )
            except BaseException as error:
                if self._replica is not None:
                    self._replica.end_run(error)
                raise
            if self._replica is not None:
                self._replica.end_run(None)
            if commit:
                self._latest[name] = plan
            return plan, arrays

    def _fetches(self, name: str, eval_node_list: Sequence[Op] | None) -> tuple[Op, ...]:
        if not isinstance(name, str) or name not in self._groups:
            raise bad_argument("name", f"one of {list(self._groups)}", name)
        # Hetu's own default is an empty list.
        nodes = () if eval_node_list is None else tuple(as_nodes(eval_node_list, "eval_node_list"))
        return nodes or self._groups[name]

    def _draw(self, name: str) -> Draw:
        return Draw(name, self._positions[name], self._store.seed, *self._share)

    def _declare(self, order: Sequence[Op]) -> None:
        variables = [node for node in order if isinstance(node, VariableOp)]
        self._store.declare(variables)
        self._variables.update(dict.fromkeys(variables))
        if self._guard is not None:
            self._guard.learn(order)

    def _visible_variables(self) -> list[VariableOp]:
        return [variable for variable in self._variables if variable.kind != "random"]

    def _inputs_of(self, fetches: tuple[Op, ...]) -> feeding.Inputs:
        def find() -> feeding.Inputs:
            order = topo_sort(fetches)
            self._declare(order)
            if self._replica is not None:
                self._replica.synchronize_if_training(order)
            return feeding.Inputs(order, self.ctx)

        return self._inputs.get(fetches, find)


def _refuse(keywords: Mapping[str, object]) -> None:
    """None and False, with which scripts leave a feature of Hetu off, pass."""
    for keyword, value in keywords.items():
        if keyword in _HETU_IDLE:
            continue
        feature = next((key for key, names in _HETU_ONLY.items() if keyword in names.split()), None)
        if feature is None:
            raise GraphTypeError(f"Executor got an unexpected keyword argument {keyword!r}")
        if value is not None and value is not False:
            raise UnsupportedError(
                f"Executor: {keyword}={value!r} belongs to Hetu's {feature}, "
                "which hetu_bn does not have"
            )


def _as_numpy(value: Value, array: Any) -> Array:
    on_host = value.device.kind == "cpu"
    return as_result(array if on_host else open_device(value.device).to_host(array))


def _as_ndarray(value: Value, array: Any) -> NDArray:
    return NDArray(array, value.device)
