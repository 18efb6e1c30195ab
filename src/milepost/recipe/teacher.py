"""The section of a recipe that names the model to distil."""

from typing import Annotated, Any

from milepost.recipe.parallel import Parallel
from milepost.recipe.section import Operational, Positive, Section, Whole


class Teacher(Section):
    source: str
    """A hub id, a folder, a checkpoint, `recipe:NAME` for that recipe's result, or `generated` for random weights."""
    revision: str = "main"
    """The branch, tag or commit of a hub model."""
    sizes: Annotated[dict[str, Any] | None, Operational] = None
    """The teacher's shape, in the form of `model.sizes`."""
    weight: Positive = 1.0
    """Each token's advantage is lowered by this weight × (the student's log-probability − the teacher's)."""
    nodes: Annotated[Whole, Operational] = 0
    """Further nodes for the teacher. With 0 it uses the trainer's devices, and waits on the host between steps."""
    parallel: Annotated[Parallel, Operational] = Parallel()
