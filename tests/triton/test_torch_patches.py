"""CPU tensors pass for CUDA tensors inside emulate_gpu, and only there."""

import threading

import lanecheck
import pytest
import torch
import triton


def snapshot_attributes():
    owners = (
        *(
            torch,
            torch.Tensor,
            torch.cuda,
            torch.accelerator,
            torch.version,
            torch.utils._device.DeviceContext,
        ),
        *(triton.runtime.driver, triton.runtime.Autotuner, triton.compiler.CompiledKernel),
    )
    return [
        {name: id(value) for name, value in vars(owner).items() if type(value) is not type(torch)}
        for owner in owners
    ]


def test_exit_restores_every_attribute_after_an_exception():
    with lanecheck.emulate_gpu():  # Lets lazy imports happen.
        pass
    attributes_before = snapshot_attributes()
    with pytest.raises(KeyError), lanecheck.emulate_gpu():
        assert snapshot_attributes() != attributes_before
        raise KeyError
    assert snapshot_attributes() == attributes_before
    assert torch.ones(1).device.type == "cpu"


def test_function_imported_inside_the_context_is_ordinary_outside():
    with lanecheck.emulate_gpu():
        from torch import empty
    assert vars(empty(4).untyped_storage()) == {}


@pytest.mark.parametrize(
    "create_tensor",
    [
        lambda: torch.zeros(3, device="cuda"),
        lambda: torch.zeros(3, device=0),
        lambda: torch.zeros(3, pin_memory=True).cuda(),
        lambda: torch.tensor([0, 0, 0]).to("cuda:0", torch.float32, non_blocking=True),
        lambda: torch.zeros(3).to(device=torch.device("cuda")),
        lambda: torch.ones(1).new_zeros(3, device=torch.ones(1).device),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) * 0,
        lambda: torch.nn.LayerNorm(3, device="cuda").cuda().to("cuda").bias,
    ],
)
def test_ways_to_create_a_cuda_tensor(gpu, create_tensor):
    tensor = create_tensor()
    assert tensor.is_cuda and tensor.device == torch.device("cuda", 0)
    assert tensor.tolist() == [0, 0, 0]


def test_default_device(gpu):
    with torch.device("cuda"):
        assert torch.ones(2).tolist() == [1, 1]


def test_transfers_copy_and_other_conversions_do_not(gpu):
    host = torch.ones(4) * 2
    on_device = host.cuda()
    snapshot = on_device.cpu()
    on_device.zero_()
    torch.as_tensor(host.numpy(), device="cuda").zero_()
    assert host.tolist() == snapshot.tolist() == [2] * 4
    assert on_device[1:].to("cuda").data_ptr() == on_device[1:].data_ptr()
    derived = on_device + 1
    assert derived.to(derived.device) is derived


def test_patches_reach_backward_passes_and_other_threads(gpu):
    devices = []

    def record_device(tensor):
        devices.append(torch.zeros(1, device=tensor.device).device.type)

    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(record_device)
    x.sum().backward()
    thread = threading.Thread(target=record_device, args=(x,))
    thread.start()
    thread.join()
    assert devices == ["cuda", "cuda"]


@pytest.mark.parametrize(
    ("target", "capability", "shared_bytes"),
    [("sm80", (8, 0), 166_912), ("sm89", (8, 9), 101_376), ("sm90", (9, 0), 232_448)],
)
def test_nested_context_reports_its_target(gpu, target, capability, shared_bytes):
    with lanecheck.emulate_gpu(target):
        assert torch.cuda.is_available() and torch.cuda.get_device_capability() == capability
        assert torch.cuda.get_device_properties("cuda").shared_memory_per_block_optin == shared_bytes
    assert torch.cuda.get_device_capability() == (9, 0)


def test_streams_and_events(gpu):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(torch.ones(1).device), torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        torch.cuda.current_stream().record_event(end).synchronize()
    assert start.elapsed_time(end) >= 0
    with pytest.raises(NotImplementedError, match="CUDA graphs"):
        torch.cuda.CUDAGraph()


def test_compiled_function_runs_eagerly(gpu):
    assert torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda")).item() == 2


@pytest.mark.parametrize("element_count", [5, 1 << 28])
def test_empty_tensor_holds_nan(gpu, element_count):
    tensor = torch.empty(element_count, device="cuda", requires_grad=True)
    assert tensor[:2].isnan().all() and tensor[-2:].isnan().all()


@pytest.mark.parametrize(("spelling", "target"), [("sm_90a", "sm90"), ("gfx942:xnack-", "gfx942")])
def test_a_target_may_be_spelled_as_by_a_compiler(spelling, target):
    with lanecheck.emulate_gpu(spelling) as gpu:
        assert gpu.device.target == target


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gfx906"}, "target is 'gfx906'; it must be one of sm80"),
        ({"autotune": "best"}, "autotune is 'best'"),
        ({"threads": 0}, "threads is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message), lanecheck.emulate_gpu(**options):
        pass


def test_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET is set"), lanecheck.emulate_gpu():
        pass


def test_dynamo_accepts_the_substitutes(gpu):
    from torch._dynamo.trace_rules import get_torch_obj_rule_map

    # Its first import builds this table, which rejects one function under two rules.
    assert torch.cuda.synchronize in get_torch_obj_rule_map.__wrapped__()
