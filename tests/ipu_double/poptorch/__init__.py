"""A strict stand-in for the parts of PopTorch that train_mae_ipu.py uses. It shows nothing about memory or speed."""

from . import optim  # noqa: F401
from .executor import BeginBlock, identity_loss, trainingModel  # noqa: F401
from .loader import DataLoader  # noqa: F401
from .options import (  # noqa: F401
    AutoStage,
    DataLoaderMode,
    MeanReductionStrategy,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    TensorLocationSettings,
)
