"""Faulty kernels: each finding has its kind, line, lane, argument and index."""

import linecache
import pickle
import signal

import lanecheck
import pytest
import torch
import triton
import triton.language as tl


def get_first_finding(kernel, grid, *args, **kwargs):
    """Requires the finding to be on the line that is marked `# fault`."""
    with pytest.raises(lanecheck.KernelError) as error_info:
        kernel[grid](*args, **kwargs)
    finding = error_info.value.findings[0]
    assert linecache.getline(finding.path, finding.line).endswith("# fault\n"), error_info.value
    return finding


@triton.jit
def fill_rows(out, row_stride):
    tl.store(out + tl.program_id(0) * row_stride + tl.arange(0, 128), 1.0)  # fault


def test_store_beyond_a_view_is_reported_and_not_performed(gpu):
    buffer = torch.zeros(1, 200)
    finding = get_first_finding(fill_rows, (1,), buffer[:, :127], 200)
    assert (finding.kind, finding.argument, finding.index) == ("out-of-bounds", "out", (0, 127))
    assert (finding.block, finding.thread, finding.lane) == ((0, 0, 0), 127, 31)
    assert buffer[0].tolist() == [1] * 127 + [0] * 73
    assert gpu.launches[0].findings == (finding,) and not gpu.launches[0].is_exact


def test_error_text_has_the_source_line_and_survives_pickling(gpu):
    with pytest.raises(lanecheck.KernelError) as error_info:
        fill_rows[(1,)](torch.zeros(127), 200)
    text = str(pickle.loads(pickle.dumps(error_info.value)))
    for part in (
        "kernel fill_rows",
        "out-of-bounds",
        "test_findings.py:",
        "lane 31",
        "out[127]",
        "tl.store(out",
    ):
        assert part in text


def test_bounds_are_checked_with_checks_off():
    with lanecheck.emulate_gpu(check=False):
        assert get_first_finding(fill_rows, (1,), torch.zeros(127), 200).kind == "out-of-bounds"


def test_stores_of_the_same_value_are_no_race(gpu):
    out = torch.zeros(200)
    fill_rows[(2,)](out, 72)
    assert out.tolist() == [1] * 200


def test_index_overflow_in_a_tensor_that_takes_no_memory(gpu):
    out = torch.empty(3, (1 << 30) + 8, device="cuda")
    fill_rows[(2,)](out, out.stride(0))
    finding = get_first_finding(fill_rows, (3,), out, out.stride(0))
    assert (finding.kind, finding.block) == ("index-overflow", (2, 0, 0))


@triton.jit
def swap_halves(x, HAS_BARRIER: tl.constexpr):
    index = tl.arange(0, 128)
    partner = tl.load(x + (index ^ 64))  # fault
    if HAS_BARRIER:
        tl.debug_barrier()
    tl.store(x + index, partner)  # fault


def test_race_between_warps(gpu):
    x = torch.arange(128.0)
    swap_halves[(1,)](x, True)
    assert torch.equal(x, torch.arange(128.0).roll(64))
    finding = get_first_finding(swap_halves, (1,), x, False)
    assert (finding.kind, finding.argument) == ("missing-barrier-race", "x")


@triton.jit
def sum_prefix(x, out, count):
    index = tl.arange(0, 64)
    values = tl.load(x + index)  # fault
    tl.store(out, tl.sum(tl.where(index < count, values, 0.0)))


def test_uninitialised_read_counts_only_if_it_reaches_an_output(gpu):
    x, out = torch.empty(64).cuda(), torch.empty(1, device="cuda")
    x[:40] = 1
    sum_prefix[(1,)](x, out, 40)
    assert out.item() == 40
    finding = get_first_finding(sum_prefix, (1,), x, out, 50)
    assert (finding.kind, finding.argument) == ("uninitialised-global-read", "x")


@triton.jit
def gather_through_table(table, out):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * 32 + tl.arange(0, 32), tl.load(row + tl.arange(0, 32)))  # fault


def test_pointer_table_reaches_live_tensors_only():
    rows = [torch.randn(32), torch.randn(32), torch.randn(31)]
    table, out = torch.tensor([row.data_ptr() for row in rows]), torch.zeros(3, 32)
    with lanecheck.emulate_gpu():
        gather_through_table[(2,)](table, out)
        assert torch.equal(out[:2], torch.stack(rows[:2]))
        finding = get_first_finding(gather_through_table, (3,), table, out)
        assert (finding.kind, finding.argument, finding.index) == ("out-of-bounds", "*table[2]", (31,))
        assert (
            get_first_finding(gather_through_table, (1,), torch.tensor([4096]), out).kind == "out-of-bounds"
        )


@triton.jit(debug=True)
def assert_positive(x):
    tl.device_assert(tl.load(x) > 0, "x must be positive")  # fault


def test_device_assertion(gpu):
    assert_positive[(1,)](torch.ones(1))
    finding = get_first_finding(assert_positive, (1,), torch.zeros(1))
    assert finding.kind == "assertion-failed" and "x must be positive" in finding.text


@triton.jit
def wait_for_flag(flag):
    while tl.atomic_add(flag, 0) == 0:  # fault
        pass


def test_deadlock():
    with lanecheck.emulate_gpu(timeout=5):
        assert get_first_finding(wait_for_flag, (1,), torch.zeros(1, dtype=torch.int32)).kind == "deadlock"


@triton.jit
def iterate_forever(x, out):
    value = tl.load(x)
    while value != 1:  # fault
        value = value * 6364136223846793005 + 2  # fault
    tl.store(out, value)


def test_timeout():
    with lanecheck.emulate_gpu(timeout=0.1):
        assert (
            get_first_finding(iterate_forever, (1,), torch.tensor([2]), torch.tensor([0])).kind == "timeout"
        )


def test_signal_interrupts_a_launch(gpu):
    iterate_forever[(1,)](torch.tensor([1]), torch.tensor([0]))  # Compiles it.
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            iterate_forever[(8,)](torch.tensor([2]), torch.tensor([0]))
    finally:
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert len(gpu.launches) == 1


@triton.jit
def run_unsupported_instruction(x):
    value = tl.inline_asm_elementwise(
        "vset4.u32.u32.lt $0, $1, $1, $1;", "=r,r", [tl.load(x)], tl.int32, False, 1
    )
    tl.store(x, value + 1)


def test_unsupported_instruction_is_refused_by_name(gpu):
    x = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="vset4"):
        run_unsupported_instruction[(1,)](x)
    assert x.item() == 0


@triton.jit
def increment_counter(counter):
    tl.store(counter, tl.load(counter) + 1)


def test_redundant_loads_of_a_scalar_are_no_race(gpu):
    """Every thread loads the counter, but only the value of the thread that stores is used."""
    counter = torch.tensor([4])
    increment_counter[(1,)](counter)
    assert counter.item() == 5
