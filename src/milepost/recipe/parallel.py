"""The section of a recipe that says how a model is split over its ranks."""

from milepost.recipe.section import Count, Section


class Parallel(Section):
    tp: Count = 1
    """Tensor parallelism: the number of devices over which each weight matrix is split."""
    sequence: bool = True
    """Whether tensor parallelism also splits the sequence between layers."""
    pp: Count = 1
    """Pipeline parallelism: the number of stages into which the layers are divided."""
    vp: Count = 1
    """Virtual stages in each pipeline stage."""
    first_stage: Count | None = None
    """Layers in the first pipeline stage, when it differs from the others."""
    last_stage: Count | None = None
    """Layers in the last pipeline stage, when it differs from the others."""
    cp: Count = 1
    """Context parallelism: the number of devices over which each sequence is split."""
    ep: Count = 1
    """Expert parallelism: the number of devices over which the experts are spread."""
    etp: Count = 1
    """Tensor parallelism inside an expert."""
