"""--compile on blocks like those of real models, which the demos' are too small to stand for."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import common
import train_mae_ipu as mae
from data.run import meters


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    torch._dynamo.reset()


@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=3)
def test_wide_blocks_with_stochastic_depth_compile_under_ddp(group_of_one, tmp_path):
    """They are larger than DDP's buckets, at which dynamo would split its graphs. More rates than it compiles anew."""
    flags = "--task finetune --generated_data --nb_classes 3 --depth 4 --input_size 32 --drop_path 0.1 --device cpu"
    cfg = mae.parse_config([*flags.split(), f"--out_dir={tmp_path}", "--precision=fp32"])
    model = mae.build_model(cfg, common.Start())
    images, labels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.eye(3)[:2]
    with meters.FlopCounter() as eager:
        model(images, labels, named=True)["main"].total.backward()
    model.zero_grad()

    settings = SimpleNamespace(**{**vars(cfg), "compile": True})
    parallel = common.parallelize(model, model.all_blocks(), settings, torch.device("cpu"), fixed_shapes=True)
    with meters.FlopCounter() as compiled:
        parallel(images, labels, named=True)["main"].total.backward()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    assert all(p.grad.isfinite().all() for p in common.trained(model).values())
    assert compiled.total == pytest.approx(eager.total, rel=0.01)
