"""Random changes to bytes, to JSON values and to the structure of HDF5 files."""

import copy
import zlib

import h5py
import numpy as np

NUMBERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 64, 4097, 2**31 - 1, 2**32, 2**63 - 1, 0.5, 1e-320, 1e300]
STRINGS = ["", "x", "bf16", "e4m3fn", "exact", "skipped", "paged_attention", "a\nb", "<b>&\x01\uffff", "{}"]


def mutate_bytes(random, data, replacements=(b"\0", b"\xff", b"\xff" * 4, b"\0" * 8, b"\x7f")):
    data = bytearray(data)
    if random.random() < 0.1:
        return data[: random.randrange(len(data))]
    for _ in range(random.choice([1, 1, 2, 8])):
        index = random.randrange(len(data))
        replacement = (
            random.choice(replacements) if random.random() < 0.5 else [data[index] ^ 1 << random.randrange(8)]
        )
        data[index : index + len(replacement)] = replacement
    return data


def mutate_text(random, text):
    replacements = [
        b"[",
        b"]",
        b"{",
        b"}",
        b'"',
        b"\\",
        b"\n",
        b"=",
        b"-",
        b".",
        b"9" * 9,
        b"e9",
        b"\0",
        b"\xff",
    ]
    return mutate_bytes(random, text.encode(), replacements)


def mutate_json(random, value):
    """A random walk from the root selects the node, so that a long list does not receive most mutations."""
    root = [copy.deepcopy(value)]
    parent, key = root, 0
    while isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.93:
        parent = parent[key]
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    old_value = parent[key]
    if parent is not root and random.random() < 0.15:
        del parent[key]
    elif isinstance(old_value, int | float | str) and random.random() < 0.6:
        parent[key] = random.choice(STRINGS if isinstance(old_value, str) else NUMBERS)
    else:
        parent[key] = random.choice(
            [None, True, [], {}, [old_value], [old_value, old_value], {"x": old_value}, "x", -1]
        )
    return root[0]


TYPES = ["u1", "i1", "u2", ">u2", "i2", "f2", ">f2", "i4", ">i4", "u4", "f4", "i8", "u8", "f8", "g", "?"]
TYPES += ["c8", "V1", "V2", "V3", "S2", "u1,u1", "(2,)u1"]
FILTERS = [
    {"compression": "lzf"},
    {"compression": "lzf", "shuffle": True},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf", "fletcher32": True},
    {"compression": "lzf", "scaleoffset": 0},
    {"compression": "szip"},
    {"scaleoffset": 0},
    {"chunks": True},
]
ATTRIBUTES = ["dtype", "generated", "written_only", "case", "op", "target", "recipe", "version", "head_dim"]


def choose_value(random):
    unusual_values = [
        True,
        [1, 2],
        [],
        np.bytes_(b"\xff\0a"),
        np.void(b"ab"),
        np.uint64(2**64 - 1),
        np.float16(2),
        1j,
    ]
    unusual_values += [np.nan, np.longdouble(3), h5py.Empty("f"), h5py.Empty(h5py.string_dtype())]
    return random.choice(random.choice([NUMBERS, STRINGS, unusual_values]))


def choose_dataset(random, file):
    group = file[random.choice(["inputs", "inputs", "outputs"])]
    return group[random.choice(list(group))]


def read_values(dataset):
    return np.zeros(3, "u1") if dataset.shape is None else dataset[...]


def recreate_dataset(dataset, **dataset_options):
    file, name, attributes = dataset.file, dataset.name, dict(dataset.attrs)
    del file[name]
    created = file.create_dataset(name, **dataset_options)
    created.attrs.update(attributes)
    return created


def change_shape(random, file):
    dataset = choose_dataset(random, file)
    values = read_values(dataset)
    shape = list(values.shape)
    index = random.randrange(len(shape) + 1)
    shape[index : index + random.randrange(2)] = random.choice([[], [0], [1], [2], [3], [1, 1], [17]])
    shape = random.choice([shape, shape, shape, [], [values.size], values.shape[::-1]])
    recreate_dataset(dataset, data=np.resize(values, shape))


def change_type(random, file):
    dataset = choose_dataset(random, file)
    recreate_dataset(dataset, shape=dataset.shape, dtype=random.choice(TYPES))


def change_element(random, file):
    dataset = choose_dataset(random, file)
    values = read_values(dataset)
    if values.size:
        values.flat[random.randrange(values.size)] = np.array(random.choice(NUMBERS)).astype(values.dtype)
    recreate_dataset(dataset, data=values)


def declare_huge_shape(random, file):
    dataset = choose_dataset(random, file)
    shape = random.choice(
        [None, (1 << 40,), (1 << 31, 1 << 31), (0, 1 << 62), (1 << 39, 0, 1 << 39), (1,) * 32]
    )
    recreate_dataset(
        dataset,
        shape=shape,
        dtype=dataset.dtype,
        chunks=shape and tuple(1 for _ in shape),
        maxshape=shape and tuple(None for _ in shape),
    )


def change_filters(random, file):
    dataset = choose_dataset(random, file)
    recreate_dataset(dataset, data=read_values(dataset), **random.choice(FILTERS))


def corrupt_chunk(random, file):
    dataset = choose_dataset(random, file)
    values = read_values(dataset)
    compressible = np.resize(values.flat[:5], values.shape)
    chunks = recreate_dataset(dataset, data=compressible, **random.choice(FILTERS[:3])).id
    origin = (0,) * values.ndim
    filter_mask, chunk = chunks.read_direct_chunk(origin)
    chunks.write_direct_chunk(origin, bytes(mutate_bytes(random, chunk)) or b"\0", filter_mask)


def truncate_chunk(random, file):
    dataset = choose_dataset(random, file)
    values = read_values(dataset)
    compression, encode, filter_mask = random.choice(
        [(None, bytes, 0), ("gzip", zlib.compress, 0), ("gzip", bytes, 1), ("lzf", bytes, 1)]
    )
    chunks = recreate_dataset(
        dataset, shape=values.shape, dtype=values.dtype, chunks=values.shape, compression=compression
    ).id
    chunk = encode(values.tobytes()[: random.randrange(1, values.nbytes)])
    chunks.write_direct_chunk((0,) * values.ndim, chunk, filter_mask)


def change_attribute(random, file):
    attributes = random.choice([file, file["params"], choose_dataset(random, file)]).attrs
    name = random.choice(random.choice([ATTRIBUTES, list(attributes) or ATTRIBUTES]))
    attributes.pop(name, None)
    if random.random() < 0.8:
        attributes[name] = choose_value(random)


def change_generator(random, file):
    settings = ["tokens=3", "tokens=0", "strides=odd", "pool=huge", "seed=1", "head_dim=8", "=", "dtype=f16"]
    file.attrs["case"] = f"{file.attrs['case']} {random.choice(settings)}"


def store_parameter_as_dataset(random, file):
    name = random.choice(list(file["params"].attrs))
    value = file["params"].attrs.pop(name)
    if random.random() < 0.3:
        file["params"].create_dataset(name, (), random.choice([h5py.string_dtype(), "S9", "i8", "f8"]))
    else:
        file["params"][name] = random.choice([value, choose_value(random)])


def change_link(random, file):
    name = random.choice(["inputs", "outputs", "params", *[choose_dataset(random, file).name] * 3])
    other = choose_dataset(random, file)
    del file[name]
    links = [h5py.SoftLink(name), h5py.SoftLink(other.name or "/"), h5py.ExternalLink("absent.h5", name)]
    target = random.choice([*links, file["/"], other, np.dtype("f4"), None])
    if target is not None:
        file[name] = target


MUTATIONS = [change_shape, change_type, change_element, declare_huge_shape, change_filters, corrupt_chunk]
MUTATIONS += [truncate_chunk, change_attribute, change_generator, store_parameter_as_dataset, change_link]


def mutate_hdf5(random, path):
    """Whether h5py could make the change. For example, it cannot compress a scalar."""
    try:
        with h5py.File(path, "r+") as file, np.errstate(all="ignore"):
            random.choice(MUTATIONS)(random, file)
    except (TypeError, ValueError):
        return False
    return True
