"""Other people's training loops give the same losses on the backend "symmem" as on gloo."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import fresh, ranks
from test_backend import needs_dispatcher
from torch import nn

pytestmark = [needs_dispatcher, fresh, ranks(2, backend=None, devices="cpu")]


def losses_on_each_backend(world, train):
    losses = {}
    for world.backend in ("gloo", "symmem"):
        world.init_process_group()
        torch.manual_seed(0)
        losses[world.backend] = train(world, world.folder / world.backend)
        world.meet()
        dist.destroy_process_group()
    assert len(set(losses["gloo"])) > 2 and losses["symmem"] == losses["gloo"]


def train_with_hugging_face(world, folder):
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    torch._dynamo.reset()
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        torch_compile=True,
        torch_compile_backend="aot_eager",
        max_steps=4,
        per_device_train_batch_size=2,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts
    )
    trainer.train()
    assert arguments.world_size == 2 and dist.get_backend() == world.backend
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_hugging_faces_trainer_with_torch_compile(world):
    pytest.importorskip("accelerate")
    rank = str(world.rank)
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", HF_HUB_OFFLINE="1"
    )
    losses_on_each_backend(world, train_with_hugging_face)


def train_with_fsdp2(world, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def new_model(device):
        with torch.device(device):
            return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))

    def new_sharded_model():
        return fully_shard(new_model("meta"), mesh=mesh).to_empty(device="cpu")

    mesh, batch = init_device_mesh("cpu", (2,)), world.inputs(4, 6)[world.rank]
    model = new_sharded_model()
    state_dict.set_model_state_dict(
        model,
        new_model("cpu").state_dict() if world.rank == 0 else {},
        options=state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(4):
        if step == 2:
            saving = dcp.async_save(
                model.state_dict(), checkpoint_id=folder, process_group=dist.new_group()
            )
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    saving.result()
    restored = new_sharded_model()
    dcp.load(restored.state_dict(), checkpoint_id=folder)
    assert restored(batch).square().mean().item() == losses[2]
    return losses


def test_fsdp2_loaded_from_rank_0_and_saved_in_the_background(world):
    losses_on_each_backend(world, train_with_fsdp2)
