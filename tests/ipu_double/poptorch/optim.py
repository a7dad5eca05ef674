import torch

from . import api

OWN_ARGUMENTS = [  # those that torch's AdamW does not have
    "loss_scaling",
    "accum_type",
    "first_order_momentum_accum_type",
    "second_order_momentum_accum_type",
    "max_grad_norm",
]


@api.stands_for("poptorch.optim.AdamW")
class AdamW(torch.optim.Optimizer):
    """Holds settings only. Its state lives in the executor, from which `state_dict` reads it."""

    def __init__(self, params, **arguments):
        assert isinstance(arguments.get("betas", ()), tuple), "betas must be a tuple"
        self.own = {name: arguments.pop(name, None) for name in OWN_ARGUMENTS}
        self.variable = {name for name, value in arguments.items() if value is not None}
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, **arguments})
        for group in self.param_groups:
            assert set(group) <= {"params", *self.defaults}, "unexpected group attributes"
        self.stored = {"ipu_state": None, "ipu_param": None}
        self.executor = None

    def state_dict(self):
        return {**super().state_dict(), **(self.executor._optimizer_state() if self.executor else self.stored)}

    def load_state_dict(self, state):
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError("only an IPU optimizer's state can be loaded")
        assert self.executor is None, "load the state before wrapping the model"
        self.stored = {part: state[part] for part in self.stored}
