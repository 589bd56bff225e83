"""What `jax.export` needs to serialise a function that returns a `Fit`."""

import dataclasses
import pickle

import jax
from jaxtyping import PyTree

from jaxglm.inference.clusters import Satterthwaite
from jaxglm.inference.estimability import Undetermined
from jaxglm.numerics.packing import Packed
from jaxglm.numerics.pickling import pickled_structure
from jaxglm.result import Fit, Moderation


def _pickled(structure: object) -> bytes:
    if (content := pickled_structure(structure)) is None:
        raise ValueError(
            "To export a Fit, its family, link and penalty must pickle by name. Define any class "
            "or function of your own at the top level of a module, or return only the arrays."
        )
    return content


def _fit_as_bytes(static: PyTree) -> bytes:
    """What is static in a Fit, by way of one whose every child is a leaf."""
    children = [
        jax.tree.structure(0) for f in dataclasses.fields(Fit) if not f.metadata.get("static")
    ]
    make: PyTree = jax.tree_util.PyTreeDef.from_node_data_and_children
    return _pickled(make(jax.tree_util.default_registry, (Fit, static), children))


def register_for_export() -> None:
    """Registers the nodes of a `Fit` under names that do not depend on their modules."""
    for node, dump, load in (
        (Fit, _fit_as_bytes, lambda content: pickle.loads(content).node_data()[1]),
        (Packed, _pickled, pickle.loads),
    ):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jaxglm.{node.__name__}",
            serialize_auxdata=dump,
            deserialize_auxdata=load,
        )
    for node in (Moderation, Satterthwaite, Undetermined):
        jax.export.register_namedtuple_serialization(
            node, serialized_name=f"jaxglm.{node.__name__}"
        )
