"""Random and edge operands for matrix instructions."""

import numpy as np

# Exponent and fraction bits. The low 13 bits of a tf32 operand are random too.
FLOAT_FORMATS = {
    "f16": (5, 10),
    "bf16": (8, 7),
    "tf32": (8, 23),
    "f32": (8, 23),
    "f64": (11, 52),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
}
INTEGER_BITS = {"s8": 8, "u8": 8, "s32": 32}


def get_bits(type_name):
    return INTEGER_BITS.get(type_name) or 1 + sum(FLOAT_FORMATS[type_name])


def get_bias(type_name):
    return 2 ** (FLOAT_FORMATS[type_name][0] - 1) - 1


def generate_floats(random, type_name, byte_count, exponent, spread, zero_rate=0.0, edge_rate=0.0, style=0):
    """`style` 1 gives positive values with large fractions, and 2 powers of two, which cancel."""
    exponent_bits, fraction_bits = FLOAT_FORMATS[type_name]
    bits = get_bits(type_name)
    count = byte_count * 8 // bits
    max_field, max_fraction = 2**exponent_bits - 1, 2**fraction_bits - 1
    field = exponent + get_bias(type_name) + random.randint(-spread, spread + 1, count)
    field = np.clip(field, 0, max_field - 1)
    fraction = random.randint(0, max_fraction + 1, count, dtype=np.int64)
    fraction = np.where(field == 0, fraction >> random.randint(0, fraction_bits, count), fraction)
    sign = random.randint(0, 2, count)
    if style == 1:
        sign, fraction = sign * 0, fraction | max_fraction - (max_fraction >> 5)
    elif style == 2:
        fraction = np.where(field == 0, fraction, 0)
    magnitude = field << fraction_bits | fraction
    infinity = max_field << fraction_bits
    edges = [
        1,
        max_fraction,
        max_fraction + 1,
        infinity - 1,
        infinity,
        infinity,
        infinity + 1,
        infinity + max_fraction,
    ]
    magnitude = np.where(random.random_sample(count) < edge_rate, random.choice(edges, count), magnitude)
    magnitude = np.where(random.random_sample(count) < zero_rate, 0, magnitude)
    codes = magnitude.astype(np.uint64) | sign.astype(np.uint64) << np.uint64(bits - 1)
    return codes.astype(f"<u{bits // 8}").tobytes()


def generate_operands(random, index, types, byte_counts):
    """The bytes of A, B and C. `index` selects the magnitudes, from ordinary to underflow and overflow."""
    if types[2] == "s32":
        c = random.randint(-(2**15), 2**15, byte_counts[2] // 4) >> (index % 3 * 4)
        c = c + (2**31 if index % 2 else 0)
        return random.bytes(byte_counts[0]), random.bytes(byte_counts[1]), c.astype("<u4").tobytes()
    limit = min(get_bias(types[2]), get_bias(types[0]) + get_bias(types[1]))
    underflow = -limit - int(
        random.randint(0, 1 + min(FLOAT_FORMATS[types[2]][1], 2 * FLOAT_FORMATS[types[0]][1]))
    )
    exponent = [0, 0, underflow, 0, limit - int(random.randint(0, 5)), underflow, 0, -limit + 3][index % 8]
    spread = int(random.choice([0, 1, 2, 3, 6, 12]))
    zero_rate = float(random.choice([0, 0, 0.2, 0.7]))
    edge_rate = 0.03 if index % 8 == 3 else 0
    style = int(random.choice([0, 0, 0, 1, 2]))
    c_exponent = exponent + int(random.choice([-12, -3, 0, 0, 2, 5, 12, 22]))
    if types[2] == "f16" and index % 8 != 4:
        c_exponent = min(c_exponent, 12)
    c_zero_rate = float(random.choice([0, 0.1, 0.1, 0.5]))
    return (
        generate_floats(random, types[0], byte_counts[0], exponent // 2, spread, zero_rate, edge_rate, style),
        generate_floats(
            random, types[1], byte_counts[1], exponent - exponent // 2, spread, zero_rate, edge_rate, style
        ),
        generate_floats(
            random, types[2], byte_counts[2], c_exponent, spread + 1, c_zero_rate, edge_rate, style % 2
        ),
    )
