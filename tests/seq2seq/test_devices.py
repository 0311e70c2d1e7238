"""Device selection. `torch.cuda.device_count` is mocked, so the listed GPUs are unusable."""

import pytest
import torch

from seq2seq.batching import collate
from seq2seq.devices import choose_device, open_process_group
from seq2seq.errors import AgentError


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no working GPU")
def test_auto_falls_back_to_the_cpu_if_the_gpu_is_unusable(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device("auto") == torch.device("cpu")
    assert "Using the CPU: cannot use the device 'cuda:0'" in caplog.text
    with pytest.raises(AgentError, match="cannot use the device 'cuda:0'"):
        choose_device("cuda")


@pytest.mark.parametrize(("gpu_count", "cause"), [(2, "has 2 for 4 processes"), (4, "would share cuda:0")])
def test_sharing_a_gpu_between_processes_is_rejected(monkeypatch, gpu_count, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    for name, value in {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AgentError, match=cause), open_process_group(torch.device("cuda:0")):
        pass


def test_language_lstms_run_outside_cuda_autocast(agent, examples):
    autocast_states = []
    for module in agent.modules():
        if isinstance(module, torch.nn.LSTM):
            module.register_forward_hook(lambda *_: autocast_states.append(torch.is_autocast_enabled("cuda")))
    torch.set_autocast_enabled("cuda", True)
    try:
        agent.encode(collate(examples, agent.vocabulary).text)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert autocast_states == [False, False]
