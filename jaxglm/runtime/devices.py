"""The devices, in one process or many, that take the models of a batch or the rows of one fit."""

from collections.abc import Callable, Sequence

import jax
import jax.core
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import PyTree

from jaxglm.estimation.problem import Problem
from jaxglm.numerics.compiling import Device
from jaxglm.numerics.packing import is_numeric
from jaxglm.numerics.products import SHARDED_ROWS
from jaxglm.runtime.arrays import Placement
from jaxglm.runtime.sources import Source
from jaxglm.runtime.transfers import sent, sent_whole

Devices = Sequence[Device] | int | None


def _mesh(devices: Devices, axis: str) -> Mesh | None:
    if devices is None:
        return None
    if isinstance(devices, int):
        if not 0 < devices <= jax.device_count():
            raise ValueError(f"devices is {devices}, but JAX has {jax.device_count()}.")
        devices = jax.devices()[:devices]
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    kinds = {getattr(device, "platform", None) for device in listed}
    if len(kinds) != 1 or None in kinds or len(set(listed)) < len(listed):
        raise ValueError(
            "devices must be a count, or distinct devices of one kind such as jax.devices(); "
            f"got {devices!r}."
        )
    return Mesh(np.array(listed), (axis,), axis_types=(AxisType.Auto,))


def mesh_for_batch(devices: Devices, placement: Placement) -> Mesh | None:
    mesh = _mesh(devices, "jaxglm_devices")
    if placement.traced and mesh is not None and not jax.sharding.get_abstract_mesh().empty:
        raise ValueError("Under both a mesh and a JAX transform, shard y in place of devices=.")
    return mesh


def mesh_of_rows(devices: Devices) -> Mesh | None:
    return _mesh(devices, SHARDED_ROWS)


def indexable(array: PyTree) -> PyTree:
    """An array whose models can be picked one by one, which a mesh's explicit axes forbid."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return array
    explicit = any(jax.typeof(array).sharding.spec)
    return jax.device_put(array, home_of(array)) if explicit else array


def home_of(*leaves: object) -> NamedSharding | Device | None:
    """Where results go, so that they can be combined with the first JAX array among `leaves`."""
    first = next((leaf for leaf in leaves if isinstance(leaf, jax.Array)), None)
    if first is None or not first.committed:
        return None
    if isinstance(first.sharding, NamedSharding) and first.is_fully_addressable:
        return NamedSharding(first.sharding.mesh, jax.P())
    return first.addressable_shards[0].device


def by_model(mesh: Mesh) -> NamedSharding:
    """The sharding that divides an array along its first axis."""
    return NamedSharding(mesh, jax.P(*mesh.axis_names))


def split(
    mesh: Mesh, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[slice], PyTree]
) -> jax.Array:
    """An array divided along its first axis. Each process reads only its own devices' parts."""
    places: PyTree = by_model(mesh).addressable_devices_indices_map(shape)
    with jax.set_mesh(None):  # each part is converted on its own device
        parts = [sent(read(index[0]), dtype, device) for device, index in places.items()]
    return jax.make_array_from_single_device_arrays(shape, by_model(mesh), parts)


def copied(mesh: Mesh | None, tree: PyTree) -> PyTree:
    """A tree that every process has, on every device; or on the one, if there is no mesh."""
    if mesh is None or not mesh.is_multi_process:
        return jax.device_put(tree, None if mesh is None else NamedSharding(mesh, jax.P()))
    sharding = NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(np.shape(a), sharding, lambda _: np.asarray(a)), tree
    )


def on_each(mesh: Mesh, fn: Callable[..., PyTree], specs: PyTree, *arguments: PyTree) -> PyTree:
    """`fn(*arguments)`, with each device running its own share of the models.

    The devices exchange nothing while they work, so none waits on another's slow model.
    """
    own = jax.P(*mesh.axis_names)
    sharded = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)
    if not mesh.is_multi_process:
        return sharded(*arguments)
    # Every process must be able to read every result.
    return jax.lax.with_sharding_constraint(sharded(*arguments), NamedSharding(mesh, jax.P()))


def with_rows_sent(problem: Problem, placement: Placement) -> Problem:
    """The problem with its rows on one device, for all the passes of a fit."""
    rows = {name: a for name, a in problem.rows.items() if name != "cluster" and is_numeric(a)}
    if isinstance(X := problem.X, Source):
        X.refuse_if_too_large(placement.dtype)
    return problem._replace(**{name: sent_whole(a, placement.dtype) for name, a in rows.items()})


def with_rows_split(problem: Problem, placement: Placement, mesh: Mesh) -> Problem:
    """The problem with its rows divided among the devices, and filled out with rows of weight 0."""
    n = len(problem.X)
    total = n + -n % mesh.size
    if total > n and problem.frequency is None:
        problem = problem._replace(frequency=np.ones(n))

    def divided(name: str, array: jax.Array | np.ndarray) -> jax.Array:
        dtype = np.dtype(np.int32) if name == "cluster" else placement.dtype
        if isinstance(array, jax.Array):
            widths = [(0, total - n)] + [(0, 0)] * (array.ndim - 1)
            filled = jax.numpy.pad(array, widths) if total > n else array
            return jax.device_put(filled.astype(dtype), NamedSharding(mesh, jax.P(SHARDED_ROWS)))

        def read(rows: slice) -> np.ndarray:
            first, end, _ = rows.indices(total)
            part = np.asarray(array[min(first, n) : min(end, n)])
            return np.pad(part, [(0, end - first - len(part))] + [(0, 0)] * (part.ndim - 1))

        return split(mesh, (total, *array.shape[1:]), dtype, read)

    return problem._replace(**{name: divided(name, a) for name, a in problem.rows.items()})
