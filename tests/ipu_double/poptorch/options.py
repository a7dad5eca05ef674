"""Options record what was set, under the setter's name, and freeze once they are used."""

import enum

import torch

from . import api


def _enum(name, members):
    return api.enumeration(enum.Enum(name, [(member, i) for i, member in enumerate(members.split())], module=__name__))


AutoStage = _enum("AutoStage", "SameAsIpu AutoIncrement")
DataLoaderMode = _enum("DataLoaderMode", "Sync Async AsyncRebatched")
MeanReductionStrategy = _enum("MeanReductionStrategy", "Running Post PostAndLoss")
OutputMode = _enum("OutputMode", "Final EveryN All Sum Default")
ReductionType = _enum("ReductionType", "Sum Mean NoReduction")


@api.stands_for("poptorch.PipelinedExecution")
class PipelinedExecution:
    def __init__(self, auto_stage=AutoStage.SameAsIpu):
        self.auto_stage = auto_stage


class _Group:
    REAL_NAME = ""
    SETTERS = {}  # each setter with the type of its value

    def __init__(self, values=None):
        self.values = {} if values is None else values

    def _record(self, name, value):
        if self.values.get("frozen"):
            raise AttributeError(f"cannot set {name}: the options are in use")
        self.values[name] = value
        return self

    def __getattr__(self, name):
        if name not in self.SETTERS:
            raise AttributeError(f"{self.REAL_NAME}.{name} does not exist, or not in this double")

        def setter(*args, **kwargs):
            api.check_call(f"{self.REAL_NAME}.{name}", args, kwargs)
            (value,) = [*args, *kwargs.values()] or [True]
            assert isinstance(value, self.SETTERS[name]), f"{name}({value!r})"
            if name == "randomSeed":
                torch.manual_seed(value)
            return self._record(name, value)

        return setter


class TensorLocationSettings(_Group):
    REAL_NAME = "poptorch.TensorLocationSettings"
    SETTERS = {"useReplicatedTensorSharding": bool, "minElementsForReplicatedTensorSharding": int}


class _Training(_Group):
    REAL_NAME = "poptorch.options._TrainingOptions"
    SETTERS = {
        "gradientAccumulation": int,
        "accumulationAndReplicationReductionType": ReductionType,
        "setMeanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy,
        "setAutomaticLossScaling": bool,
    }


class _Precision(_Group):
    REAL_NAME = "poptorch.options._PrecisionOptions"
    SETTERS = {"enableStochasticRounding": bool, "setPartialsType": torch.dtype}


class _TensorLocations(_Group):
    REAL_NAME = "poptorch.options._TensorLocationOptions"
    SETTERS = {"setOptimizerLocation": TensorLocationSettings}


@api.stands_for("poptorch.options._PopartOptions")
class _Popart(_Group):
    def set(self, key, value):
        api.check_session_option(key)
        return self._record(key, value)


class Options(_Group):
    REAL_NAME = "poptorch.Options"
    SETTERS = {
        "replicationFactor": int,
        "randomSeed": int,
        "autoRoundNumIPUs": bool,
        "outputMode": OutputMode,
        "setExecutionStrategy": PipelinedExecution,
        "setAvailableMemoryProportion": dict,
        "enableExecutableCaching": str,
        "useIpuModel": bool,
        "useOfflineIpuTarget": int,
    }

    def __init__(self):
        super().__init__({"replicationFactor": 1, "gradientAccumulation": 1, "outputMode": OutputMode.Final})
        self.Training = _Training(self.values)
        self.Precision = _Precision(self.values)
        self.TensorLocations = _TensorLocations(self.values)
        self._Popart = _Popart(self.values)


def use(options):
    """Freezes them. Returns (micro-batches for each replica, replicas of this process)."""
    options.values["frozen"] = True
    return options.values["gradientAccumulation"], options.values["replicationFactor"]
