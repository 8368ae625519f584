"""Cases for ldmatrix, stmatrix, movmatrix, mma, wmma and wgmma."""

import itertools
import re

import numpy as np
from case import Case, format_registers, format_shared_copy, format_thread_address, make_generator
from operands import FLOAT_FORMATS, generate_floats, generate_operands, get_bits

FP8_PAIRS = list(itertools.product(["e4m3", "e5m2"], repeat=2))
INT8_PAIRS = list(itertools.product(["s8", "u8"], repeat=2))


def format_loads(prefix, count, offset, bits=32):
    loads = (f"ld.global.b{bits} %{prefix}{i}, [%x0+{offset + i * bits // 8}];\n" for i in range(count))
    return f".reg .b{bits} %{prefix}<{count}>;\n" + "".join(loads)


def format_stores(prefix, count, bits=32):
    stores = (f"st.global.b{bits} [%x1+{i * bits // 8}], %{prefix}{i};\n" for i in range(count))
    return format_thread_address("%x1", "%out", count * bits // 8) + "".join(stores)


def interleave_by_thread(thread_count, *operands):
    return np.hstack([np.frombuffer(data, np.uint8).reshape(thread_count, -1) for data in operands]).tobytes()


def make_register_case(opcode, types, counts, block_count):
    """`types` and `counts` give the element types and register counts of A, B, C and D."""
    bits = 64 if types[0] == "f64" else 32
    sizes = [count * bits // 8 for count in counts]
    random = make_generator(opcode)
    data = b"".join(
        interleave_by_thread(32, *generate_operands(random, index, types, [32 * size for size in sizes]))
        for index in range(block_count)
    )
    body = format_thread_address("%x0", "%in", sum(sizes[:3]))
    for index, prefix in enumerate("abc"):
        body += format_loads(prefix, counts[index], sum(sizes[:index]), bits)
    a, b, c, d = (format_registers(prefix, count) for prefix, count in zip("abcd", counts, strict=True))
    body += f".reg .b{bits} %d<{counts[3]}>;\n{opcode} {d}, {a}, {b}, {c};\n" + format_stores(
        "d", counts[3], bits
    )
    return Case(opcode, body, data, bytes(block_count * 32 * sizes[3]), block_count)


def parse_shape(shape):
    return [int(size) for size in re.findall(r"\d+", shape)]


def count_registers(element_count, type_name):
    return element_count * min(get_bits(type_name), 32) // 1024


def make_mma_case(shape, a, b, accumulator, modifier=""):
    m, n, k = parse_shape(shape)
    types = (a, b, accumulator, accumulator)
    counts = [
        count_registers(size, name) for size, name in zip((m * k, k * n, m * n, m * n), types, strict=True)
    ]
    opcode = f"mma.sync.aligned.{shape}.row.col{modifier}.{accumulator}.{a}.{b}.{accumulator}"
    return make_register_case(opcode, types, counts, 6 if accumulator == "s32" else 96 if a == b else 16)


def generate_mma_cases():
    for shape in ("m16n8k8", "m16n8k16"):
        for factor, accumulator in (("f16", "f32"), ("f16", "f16"), ("bf16", "f32")):
            yield make_mma_case(shape, factor, factor, accumulator)
    for shape in ("m16n8k4", "m16n8k8"):
        yield make_mma_case(shape, "tf32", "tf32", "f32")
    for shape, (a, b), accumulator in itertools.product(("m16n8k16", "m16n8k32"), FP8_PAIRS, ("f32", "f16")):
        yield make_mma_case(shape, a, b, accumulator)
    for modifier in ("", ".satfinite"):
        for shape, (a, b) in itertools.product(("m8n8k16", "m16n8k16", "m16n8k32"), INT8_PAIRS):
            yield make_mma_case(shape, a, b, "s32", modifier)
    for shape in ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"):
        yield make_mma_case(shape, "f64", "f64", "f64")
    for modifier in (".rn", ".rz", ".rm", ".rp"):
        yield make_mma_case("m8n8k4", "f64", "f64", "f64", modifier)


def generate_movement_cases():
    body = format_thread_address("%x0", "%in", 4) + format_loads("a", 1, 0)
    body += "movmatrix.sync.aligned.m8n8.trans.b16 %a0, %a0;\n" + format_stores("a", 1)
    yield Case("movmatrix", body, make_generator("movmatrix").bytes(128), bytes(128))
    for mnemonic, count, modifier in itertools.product(("ldmatrix", "stmatrix"), (1, 2, 4), ("", ".trans")):
        opcode = f"{mnemonic}.sync.aligned.m8n8.x{count}{modifier}.shared.b16"
        body = format_shared_copy("fill", "%in", 1024, True)
        body += "mad.lo.u32 %t3, %thread, 37, 5;\nand.b32 %t3, %t3, 63;\nmad.lo.u32 %t3, %t3, 16, %shared;\n"
        body += format_thread_address("%x0", "%in", 16) + format_loads("a", count, 1024)
        if mnemonic == "ldmatrix":
            body += f"{opcode} {format_registers('a', count)}, [%t3];\n" + format_stores("a", count)
        else:
            body += f"{opcode} [%t3], {format_registers('a', count)};\nbar.sync 0;\n"
            body += format_shared_copy("dump", "%out", 1024, False)
        yield Case(opcode, body, make_generator(opcode).bytes(1536), bytes(1024), shared_bytes=1024)


def count_wmma_registers(shape, operand, type_name):
    m, n, k = parse_shape(shape)
    if type_name == "f16" and operand in "ab":
        return 8
    return count_registers({"a": m * k, "b": k * n}.get(operand, m * n), type_name)


def make_wmma_memory_case(shape, operand, type_name, layout, space, stride):
    """Each element of the source holds its own index, so the output shows the fragment layout."""
    count = count_wmma_registers(shape, operand, type_name)
    bits = 64 if type_name == "f64" else 32
    direction = "store" if operand == "d" else "load"
    opcode = f"wmma.{direction}.{operand}.sync.aligned.{layout}.{shape}{space}.{type_name}"
    element_bytes = get_bits(type_name) // 8
    indices = np.arange(8192 // element_bytes)
    data = (
        (indices + (indices >> 8) * 7 if element_bytes == 1 else indices)
        .astype(f"<u{element_bytes}")
        .tobytes()
    )
    registers, stride_operand = format_registers("a", count), f", {stride}" if stride else ""
    if operand == "d":
        body = format_thread_address("%x0", "%in", count * bits // 8) + format_loads("a", count, 0, bits)
        body += f"{opcode} [%out], {registers}{stride_operand};\n"
    else:
        body = format_shared_copy("fill", "%in", 8192, True) if space == ".shared" else ""
        body += f".reg .b{bits} %a<{count}>;\n"
        body += f"{opcode} {registers}, [{'%shared' if space == '.shared' else '%in'}]{stride_operand};\n"
        body += format_stores("a", count, bits)
    return Case(f"{opcode}.stride{stride}", body, data, bytes(8192), shared_bytes=8192)


def generate_wmma_cases():
    shapes = ("m16n16k16", "m8n32k16", "m32n8k16")
    forms = [
        (shape, factor, accumulator)
        for shape in shapes
        for factor, accumulator in (("f16", "f16"), ("bf16", "f32"), ("s8", "s32"))
    ]
    for shape, factor, accumulator in [*forms, ("m16n16k8", "tf32", "f32"), ("m8n8k4", "f64", "f64")]:
        for operand, type_name in zip("abcd", (factor, factor, accumulator, accumulator), strict=True):
            for layout in ("row", "col"):
                space = ".shared" if layout == "col" and operand != "d" else ".global"
                yield make_wmma_memory_case(
                    shape, operand, type_name, layout, space, 48 if layout == "col" else 0
                )
        variants = [
            ("row.col", factor, accumulator, accumulator, ""),
            ("col.row", factor, accumulator, accumulator, ""),
        ]
        if factor == "f16":
            variants += [
                ("row.row", factor, c, d, "") for c, d in (("f32", "f32"), ("f16", "f32"), ("f32", "f16"))
            ]
        if factor == "s8":
            variants += [
                ("row.col", "u8", "s32", "s32", ".satfinite"),
                ("col.col", "s8", "s32", "s32", ".satfinite"),
            ]
        for layouts, a, c, d, suffix in variants:
            types = (a, a, c, d)
            names = f"{d}.{c}" if a == "f16" else f"{d}.{a}.{a}.{c}"
            counts = [
                count_wmma_registers(shape, operand, name)
                for operand, name in zip("abcd", types, strict=True)
            ]
            yield make_register_case(
                f"wmma.mma.sync.aligned.{layouts}.{shape}.{names}{suffix}", types, counts, 16
            )


def make_descriptor(start, leading_offset, stride_offset, swizzle=0, base_offset=0):
    return (
        start >> 4 | leading_offset >> 4 << 16 | stride_offset >> 4 << 32 | base_offset << 49 | swizzle << 62
    )


def make_wgmma_case(
    name, n, types, blocks, is_a_shared, modifier="", scales=(1, 1), transposes=(0, 0), repeat_count=1
):
    """A block is (shared memory, descriptor of A, descriptor of B, scale-d, A registers, C registers)."""
    a, b, accumulator = types
    count = n * get_bits(accumulator) // 64
    shared_bytes = len(blocks[0][0])
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k{256 // get_bits(a)}{modifier}.{accumulator}.{a}.{b}"
    operands = [
        format_registers("c", count),
        "%x3" if is_a_shared else format_registers("a", 4),
        "%x4",
        "%p1",
    ]
    if accumulator != "s32":
        operands += scales
    if get_bits(a) == 16:
        operands += transposes if is_a_shared else transposes[1:]
    block_bytes = shared_bytes + 32 + 128 * (16 + 4 * count)
    body = f"mad.wide.u32 %x2, %block, {block_bytes}, %in;\n" + format_shared_copy(
        "fill", "%x2", shared_bytes, True
    )
    body += f"""ld.global.v2.b64 {{%x3, %x4}}, [%x2+{shared_bytes}];
ld.global.b32 %t3, [%x2+{shared_bytes + 16}];
setp.ne.u32 %p1, %t3, 0;
bfe.u32 %t3, %shared, 4, 14;
mad.wide.u32 %x3, %t3, 1, %x3;
mad.wide.u32 %x4, %t3, 1, %x4;
mad.wide.u32 %x0, %thread, {16 + 4 * count}, %x2;
"""
    body += format_loads("a", 4, shared_bytes + 32) + format_loads("c", count, shared_bytes + 48)
    body += "wgmma.fence.sync.aligned;\n" + f"{opcode} {', '.join(map(str, operands))};\n" * repeat_count
    body += "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;\n" + format_stores("c", count)
    data = b"".join(
        shared + np.array([*fields, 0], "<u8").tobytes() + interleave_by_thread(128, a_data, c_data)
        for shared, *fields, a_data, c_data in blocks
    )
    output = bytes(len(blocks) * 512 * count)
    return Case(f"{opcode}.{name}", body, data, output, len(blocks), 128, shared_bytes=shared_bytes)


def generate_wgmma_arithmetic_cases():
    forms = [("f16", "f16", "f32"), ("f16", "f16", "f16"), ("bf16", "bf16", "f32"), ("tf32", "tf32", "f32")]
    forms += [(a, b, accumulator) for a, b in FP8_PAIRS for accumulator in ("f32", "f16")]
    forms += [(a, b, "s32") for a, b in INT8_PAIRS]
    for types in forms:
        variants = [("registers", False, {}), ("shared", True, {"repeat_count": 2})]
        if types[2] == "s32":
            variants += [("registers", False, {"modifier": ".satfinite"})]
        elif types[0] == types[1]:
            variants += [("negate_a", False, {"scales": (-1, 1)}), ("negate_b", True, {"scales": (1, -1)})]
        for name, is_a_shared, options in variants:
            random = make_generator(".".join((name, *types)))
            blocks = []
            for index in range(96 if name == "registers" and types[2] != "s32" else 8):
                a, b, c = generate_operands(random, index, types, (2048, 256, 64 * get_bits(types[2])))
                descriptors = make_descriptor(256, 128, 256), make_descriptor(0, 128, 256)
                blocks.append((b + a if is_a_shared else b, *descriptors, index % 7 != 6, a, c))
            yield make_wgmma_case(name, 8, types, blocks, is_a_shared, **options)


def generate_descriptor(random, swizzle, index, max_offset):
    """From index 1 on, the start is within a swizzle pattern. From 3 on, there is a base offset."""
    start = 1024 * random.randint(0, 2) + (32 * random.randint(0, 4) if index >= 1 else 0)
    start += 128 * random.randint(0, 8) if index >= 2 else 0
    unit = 16 if swizzle == 0 else 2048 >> swizzle if index < 4 else 128
    offsets = [unit * int(random.randint(1, max(2, max_offset // unit + 1))) for _ in range(2)]
    return make_descriptor(int(start), *offsets, swizzle, int(random.randint(1, 8)) if index >= 3 else 0)


def generate_wgmma_layout_cases():
    shared_bytes = 40960
    forms = [(("f16", "f16", "f32"), n, transposes) for n in (24, 136) for transposes in ((0, 1), (1, 0))]
    forms += [(("bf16", "bf16", "f32"), 256, (1, 1)), (("f16", "f16", "f16"), 64, (0, 0))]
    forms += [
        (types, 48, (0, 0))
        for types in (("tf32", "tf32", "f32"), ("e4m3", "e5m2", "f32"), ("s8", "u8", "s32"))
    ]
    for (types, n, transposes), swizzle in itertools.product(forms, range(4)):
        name = f"swizzle{swizzle}.transpose{transposes[0]}{transposes[1]}"
        random = make_generator(f"{name}.{n}.{types[0]}")
        is_float = types[0] in FLOAT_FORMATS
        shared = (
            generate_floats(random, types[0], shared_bytes, 0, 2) if is_float else random.bytes(shared_bytes)
        )
        blocks = []
        for index in range(2 if n > 48 else 3):
            descriptors = [generate_descriptor(random, swizzle, index, 1024) for _ in range(2)]
            blocks.append((shared, *descriptors, 0, bytes(2048), bytes(8 * n * get_bits(types[2]))))
        yield make_wgmma_case(name, n, types, blocks, True, transposes=transposes)
    # A is an identity matrix and the elements of B are distinct, so the output shows the addresses.
    identity = np.zeros((128, 4, 2), "<u2")
    for lane, register, half in itertools.product(range(32), range(4), range(2)):
        if lane // 4 + register % 2 * 8 == lane % 4 * 2 + half + register // 2 * 8:
            identity[lane, register, half] = 0x3C00
    shared = (np.arange(shared_bytes // 2) + 0x400).astype("<u2").tobytes()
    for swizzle, transpose in itertools.product(range(4), range(2)):
        name = f"addresses.swizzle{swizzle}.transpose{transpose}"
        random = make_generator(name)
        blocks = [
            (
                shared,
                0,
                generate_descriptor(random, swizzle, index // 2, 2048),
                0,
                identity.tobytes(),
                bytes(128 * 160),
            )
            for index in range(10)
        ]
        yield make_wgmma_case(name, 80, ("f16", "f16", "f32"), blocks, False, transposes=(0, transpose))


def generate_cases():
    yield from generate_movement_cases()
    yield from generate_mma_cases()
    yield from generate_wmma_cases()
    yield from generate_wgmma_arithmetic_cases()
    yield from generate_wgmma_layout_cases()
