"""Cases for bulk copies, tensor copies and tensor maps."""

import itertools

import numpy as np
from case import Case, TensorMap, format_registers, format_shared_copy, make_generator
from operands import FLOAT_FORMATS, generate_floats

# In the order of CUtensorMapDataType.
DATA_TYPES = [
    "u8",
    "u16",
    "u32",
    "s32",
    "u64",
    "s64",
    "f16",
    "f32",
    "f64",
    "bf16",
    "f32_ftz",
    "tf32",
    "tf32_ftz",
]
ELEMENT_BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4]
TILE_BYTES = 8192
# The input has a tensor map, coordinates for each block, the initial tile and a tensor.
COORDINATES_OFFSET = 128
TILE_OFFSET = 1024
TENSOR_OFFSET = TILE_OFFSET + TILE_BYTES

PROLOGUE = f"""add.u32 %t8, %shared, {TILE_BYTES};
setp.eq.u32 %p1, %thread, 0;
@%p1 mbarrier.init.shared::cta.b64 [%t8], 1;
add.u64 %x2, %in, {TILE_OFFSET};
{format_shared_copy("fill", "%x2", TILE_BYTES, True)}
mad.wide.u32 %x0, %block, 32, %in;
.reg .b32 %c<5>;
{"".join(f"ld.global.b32 %c{i}, [%x0+{COORDINATES_OFFSET + 4 * i}];" for i in range(5))}
ld.global.b32 %t9, [%x0+{COORDINATES_OFFSET + 20}];
add.u32 %t9, %t9, %shared;
"""
CLUSTER_BARRIER = "barrier.cluster.arrive;\nbarrier.cluster.wait;\n"
STORE_WAIT = "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;\nbar.sync 0;\n"
COMPLETION = "mbarrier::complete_tx::bytes"


def format_load(copy, byte_count, barrier=""):
    """Waits for `copy` and writes the tile out. A wrong `byte_count` leaves the output unchanged."""
    return f"""@%p1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%t8], {byte_count};
{barrier}{copy}
mov.u32 %t3, 0;
wait:
mbarrier.test_wait.parity.shared::cta.b64 %p2, [%t8], 0;
add.u32 %t3, %t3, 1;
setp.gt.u32 %p3, %t3, 1000000;
@%p3 ret;
@!%p2 bra wait;
{barrier}mad.wide.u32 %x1, %block, {TILE_BYTES}, %out;
{format_shared_copy("dump", "%x1", TILE_BYTES, False)}"""


def generate_data(random, type_name, byte_count):
    type_name = type_name.removesuffix("_ftz")
    if type_name not in FLOAT_FORMATS:
        return (
            random.bytes(byte_count)
            if type_name != "u32"
            else (random.randint(-4, 5, byte_count // 4).astype("<i4").tobytes())
        )
    chunks = (
        generate_floats(
            random, type_name, 64, -(2 ** (FLOAT_FORMATS[type_name][0] - 1)) * (i % 2), 4, 0.1, 0.2
        )
        for i in range(byte_count // 64 + 1)
    )
    return b"".join(chunks)[:byte_count]


def make_input(coordinates, tile, tensor=b""):
    """A row of `coordinates` has the five coordinates and the offset in the tile."""
    table = np.zeros(((TILE_OFFSET - COORDINATES_OFFSET) // 32, 8), "<i4")
    table[: len(coordinates), :6] = coordinates
    return bytes(COORDINATES_OFFSET) + table.tobytes() + tile + tensor


def make_case(name, body, data, output, block_count=1, **options):
    return Case(
        name, PROLOGUE + body, data, output, block_count, 128, shared_bytes=TILE_BYTES + 256, **options
    )


def make_map(random, data_type, rank, swizzle, row_bytes, has_element_strides=False, fill=0):
    element_bytes = ELEMENT_BYTES[data_type]
    box = [row_bytes // element_bytes, *{1: [], 2: [19], 3: [7, 3], 4: [5, 2, 3], 5: [3, 2, 3, 2]}[rank]]
    sizes = [size + int(random.randint(1, 4)) for size in box]
    strides, stride = [], (sizes[0] * element_bytes + 31) // 16 * 16
    for size in sizes[1:]:
        strides.append(stride)
        stride *= size
    element_strides = [2, 2, 3, 1, 2][:rank] if has_element_strides else [1] * rank
    return TensorMap(
        data_type, sizes, strides, box, element_strides, swizzle, fill, data_offset=TENSOR_OFFSET
    ), stride


def count_box_bytes(tensor_map):
    """The element stride of dimension 0 has no effect."""
    counts = [
        -(-size // stride)
        for size, stride in zip(tensor_map.box, [1, *tensor_map.element_strides[1:]], strict=True)
    ]
    return int(np.prod(counts)) * ELEMENT_BYTES[tensor_map.data_type]


def make_load_case(name, data_type, rank, *arguments, **options):
    random = make_generator(name)
    tensor_map, tensor_bytes = make_map(random, data_type, rank, *arguments, **options)
    unit = 16 // ELEMENT_BYTES[data_type]
    coordinates = [[0] * 6, [unit, 3, 2, 1, 1, 384], [-unit, -2, -1, 0, 0, 128], [0, 1, 1, 2, -1, 1024]]
    copy = f"@%p1 cp.async.bulk.tensor.{rank}d.shared::cluster.global.{COMPLETION} "
    copy += f"[%t9], [%in, {format_registers('c', rank)}], [%t8];"
    data = make_input(
        coordinates, b"\x5a" * TILE_BYTES, generate_data(random, DATA_TYPES[data_type], tensor_bytes)
    )
    body = format_load(copy, count_box_bytes(tensor_map))
    return make_case(name, body, data, bytes(4 * TILE_BYTES), 4, tensor_maps=(tensor_map,))


def make_store_case(name, operation, data_type, rank, *arguments, **options):
    random = make_generator(name)
    tensor_map, tensor_bytes = make_map(random, data_type, rank, *arguments, **options)
    tensor_map.is_output, tensor_map.data_offset = True, 0
    mnemonic = "cp.reduce" if operation else "cp"
    opcode = f"{mnemonic}.async.bulk.tensor.{rank}d.global.shared::cta{operation}.bulk_group"
    body = f"@%p1 {opcode} [%in, {format_registers('c', rank)}], [%t9];\n{STORE_WAIT}"
    coordinates = [[16 // ELEMENT_BYTES[data_type], 4, 2, 1, 1, 384]]
    data = make_input(coordinates, generate_data(random, DATA_TYPES[data_type], TILE_BYTES))
    output = generate_data(random, DATA_TYPES[data_type], tensor_bytes)
    return make_case(name, body, data, output, tensor_maps=(tensor_map,))


def generate_tensor_cases():
    geometries = [(0, 48), (1, 32), (2, 64), (3, 128), (1, 16), (2, 32), (3, 64), (3, 48)]
    for rank, (swizzle, row_bytes) in itertools.product(range(1, 6), geometries):
        suffix, data_type = f"{rank}d.swizzle{swizzle}.row{row_bytes}", (0, 1, 2, 4)[(rank + swizzle) % 4]
        yield make_load_case(f"tensor.load.{suffix}", data_type, rank, swizzle, row_bytes)
        yield make_store_case(f"tensor.store.{suffix}", "", data_type, rank, swizzle, row_bytes)
    for rank in (2, 5):
        yield make_load_case(f"tensor.load.{rank}d.strided", 1, rank, 0, 64, True)
    yield make_store_case("tensor.store.3d.strided", "", 1, 3, 0, 64, True)
    for data_type in range(6, 13):
        yield make_load_case(f"tensor.load.nan_fill.{DATA_TYPES[data_type]}", data_type, 2, 0, 256, fill=1)
        yield make_store_case(f"tensor.store.{DATA_TYPES[data_type]}", "", data_type, 2, 0, 256)
    for operation, data_type in itertools.product(
        ("add", "min", "max", "inc", "dec", "and", "or", "xor"), range(2, 13)
    ):
        if operation in ("add", "min", "max") or data_type < 6:
            name = f"tensor.reduce.{operation}.{DATA_TYPES[data_type]}"
            yield make_store_case(name, f".{operation}", data_type, 2, 3, 128)
    case = make_load_case("tensor.load.multicast", 1, 2, 3, 128)
    copy = f"""setp.eq.and.u32 %p2, %block, 1, %p1;
@%p2 cp.async.bulk.prefetch.tensor.2d.L2.global [%in, {{%c0, %c1}}];
.reg .b16 %mask;
mov.b16 %mask, 15;
@%p2 cp.async.bulk.tensor.2d.shared::cluster.global.tile.{COMPLETION}.multicast::cluster
  [%t9], [%in, {{%c0, %c1}}], [%t8], %mask;"""
    case.body = PROLOGUE + format_load(copy, count_box_bytes(case.tensor_maps[0]), CLUSTER_BARRIER)
    case.cluster_size = 4
    yield case


def generate_tf32_tie_case():
    case = make_load_case("tensor.load.tf32_ties", 11, 2, 0, 256)
    words = np.frombuffer(case.input, "<u4").copy()
    words[TENSOR_OFFSET // 4 :] = words[TENSOR_OFFSET // 4 :] & 0xFFFFE000 | 0x1000
    case.input = words.tobytes()
    yield case


def generate_fault_cases():
    """Each replaces one word of the first block's row of coordinates, or the opcode's rank."""
    for direction, (fault, index, value) in itertools.product(
        ("load", "store"),
        (
            ("odd_coordinate", 0, 1),
            ("negative_row", 1, -1),
            ("negative_column", 0, -8),
            ("shared_alignment", 5, 64),
            ("rank", 2, 0),
        ),
    ):
        name = f"tensor.{direction}.{fault}"
        case = (
            make_load_case(name, 1, 2, 0, 64)
            if direction == "load"
            else make_store_case(name, "", 1, 2, 0, 64)
        )
        words = np.frombuffer(case.input, "<i4").copy()
        words[COORDINATES_OFFSET // 4 + index] = value
        case.input = words.tobytes()
        if fault == "rank":
            case.body = case.body.replace(".2d.", ".3d.").replace("{%c0, %c1}", "{%c0, %c1, %c2}")
        yield case


def generate_bulk_cases():
    def make_bulk_case(name, body, type_name="u8", block_count=1, **options):
        random = make_generator(name)
        tiles = [generate_data(random, type_name, TILE_BYTES) for _ in range(2 + block_count)]
        data = make_input([[0, 0, 0, 0, 0, 48]] * block_count, *tiles[:2])
        return make_case(name, body, data, b"".join(tiles[2:]), block_count, **options)

    for space in ("cta", "cluster"):
        copy = "@%p1 cp.async.bulk.prefetch.L2.global [%in], 1024;\n"
        copy += f"@%p1 cp.async.bulk.shared::{space}.global.{COMPLETION}"
        yield make_bulk_case(
            f"bulk.load.{space}", format_load(f"{copy} [%t9], [%in+{TENSOR_OFFSET + 16}], 4112, [%t8];", 4112)
        )
    yield make_bulk_case(
        "bulk.store",
        f"@%p1 cp.async.bulk.global.shared::cta.bulk_group [%out+32], [%t9], 4112;\n{STORE_WAIT}",
    )
    neighbour = "xor.b32 %t4, %block, 1;\n"
    neighbour += "mapa.shared::cluster.u32 %t5, %t8, %t4;\nmapa.shared::cluster.u32 %t6, %t9, %t4;\n"
    for prefix, suffix in (("cp", ""), ("cp.reduce", ".add.u32"), ("cp.reduce", ".min.s32")):
        copy = f"{neighbour}@%p1 {prefix}.async.bulk.shared::cluster.shared::cta.{COMPLETION}{suffix} "
        copy += "[%t6+4096], [%t9], 2048, [%t5];"
        yield make_bulk_case(
            f"bulk.cluster{suffix}", format_load(copy, 2048, CLUSTER_BARRIER), "u8", 2, cluster_size=2
        )
    forms = [
        f"{operation}.{name}"
        for operation in ("min", "max")
        for name in ("u32", "s32", "u64", "s64", "f16", "bf16")
    ]
    forms += [f"add.{name}" for name in ("u32", "s32", "u64", "f32", "f64", "noftz.f16", "noftz.bf16")]
    for form in [*forms, "inc.u32", "dec.u32", "and.b32", "or.b64", "xor.b32"]:
        body = f"@%p1 cp.reduce.async.bulk.global.shared::cta.bulk_group.{form} [%out+48], [%t9], 8000;\n"
        yield make_bulk_case(f"bulk.reduce.{form}", body + STORE_WAIT, form.split(".")[-1])


def format_replacement(field, operands, address="%shared"):
    bits = 64 if field in ("global_address", "global_stride") else 32
    return f"@%p1 tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [{address}], {operands};\n"


def generate_replacement_cases():
    """Each replacement applies to a map of zeros and a map of ones, so the output shows the field's bits."""
    groups = {
        "global_address": ["0x7f1234567890"],
        "rank": range(5),
        "box_dim": [f"{i}, {value}" for i in range(5) for value in (1, 77, 256)],
        "global_dim": [f"{i}, {value}" for i in range(5) for value in (0, 1, 0x12345678)],
        "global_stride": [f"{i}, {value}" for i in range(4) for value in (16, 0xABCDEF1230)],
        "element_stride": [f"{i}, {value}" for i in range(5) for value in (1, 3, 8)],
        "elemtype": range(13),
        "interleave_layout": range(3),
        "swizzle_mode": range(4),
        "fill_mode": range(2),
    }
    for field, operand_lists in groups.items():
        body = ""
        for index, operands in enumerate(operands for operands in operand_lists for _ in range(2)):
            body += f"add.u32 %t4, %shared, {128 * index};\n" + format_replacement(field, operands, "%t4")
        body += "bar.sync 0;\n" + format_shared_copy("dump", "%out", TILE_BYTES, False)
        data = make_input([[0] * 6], (bytes(128) + b"\xff" * 128) * (TILE_BYTES // 256))
        yield make_case(f"tensormap.replace.{field}", body, data, bytes(TILE_BYTES))
    # Builds a map from zeros, as Triton does.
    for swizzle, element_type in ((0, 6), (3, 10), (2, 1)):
        body = f"add.u64 %x3, %in, {TENSOR_OFFSET};\n" + format_replacement("global_address", "%x3")
        for field, operands in (
            ("rank", 1),
            ("box_dim", "0, 32" if swizzle < 3 else "0, 64"),
            ("box_dim", "1, 16"),
            ("global_dim", "0, 56"),
            ("global_dim", "1, 17"),
            ("global_stride", "0, 144"),
            ("element_stride", "0, 1"),
            ("element_stride", "1, 1"),
            ("elemtype", element_type),
            ("interleave_layout", 0),
            ("swizzle_mode", swizzle),
            ("fill_mode", 0),
        ):
            body += format_replacement(field, operands)
        body += """bar.sync 0;
setp.lt.u32 %p2, %thread, 32;
@%p2 tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
  [%in], [%shared], 128;
@%p2 fence.proxy.tensormap::generic.acquire.gpu [%in], 128;
bar.sync 0;
@%p1 st.shared.b64 [%shared], 0;
"""
        copy = f"@%p1 cp.async.bulk.tensor.2d.shared::cluster.global.{COMPLETION} "
        copy += "[%t9], [%in, {%c0, %c1}], [%t8];"
        body += "bar.sync 0;\n" + format_load(copy, 2048 if swizzle == 3 else 1024)
        name = f"tensormap.build.swizzle{swizzle}"
        data = make_input([[8, 3, 0, 0, 0, 1024]], bytes(TILE_BYTES), make_generator(name).bytes(4096))
        yield make_case(name, body, data, bytes(TILE_BYTES))


def generate_cases():
    yield from generate_tensor_cases()
    yield from generate_tf32_tie_case()
    yield from generate_fault_cases()
    yield from generate_bulk_cases()
    yield from generate_replacement_cases()


def generate_descriptions():
    """Valid and invalid arguments of cuTensorMapEncodeTiled. `data_offset` is the address."""
    random = make_generator("descriptions")

    def choose(valid, invalid):
        return int(random.choice(invalid if random.random_sample() < 0.012 else valid))

    for _ in range(1500):
        rank, data_type = int(random.randint(1, 6)), int(random.randint(0, 13))
        swizzle = choose(range(4), [7])
        row_bytes = choose([16, 32, 48, 64, 128, 256][: [6, 2, 4, 5][swizzle % 4]], [8, 24, 256])
        box = [row_bytes // ELEMENT_BYTES[data_type]]
        box += [choose([1, 1, 2, 3, 8, 64, 256][: 9 - rank], [0, 257]) for _ in range(rank - 1)]
        size_choices = [1, 2, 7, 64, 300, 4096, 123457, 2**32][: random.randint(2, 9)]
        sizes = [choose(size_choices, [0, 2**32 + 1]) for _ in range(rank)]
        stride_choices = [0, 16, 128, 4112, 2**20, 0x123456780, 2**40 - 16][: random.randint(3, 8)]
        strides = [choose(stride_choices, [8, 2**40]) for _ in range(rank - 1)]
        element_strides = [choose([1, 1, 1, 1, 2, 3, 8], [0, 9]) for _ in range(rank)]
        fill = choose([0, 1] if data_type >= 6 else [0], [1, 2])
        address = 0x7F0000000000 + 16 * int(random.randint(0, 2**28)) + choose([0], [8])
        interleave, l2_promotion = choose([0], [1, 2]), choose(range(4), [4])
        yield TensorMap(
            data_type,
            sizes,
            strides,
            box,
            element_strides,
            swizzle,
            fill,
            interleave,
            l2_promotion,
            data_offset=address,
        )
