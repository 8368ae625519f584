"""A case file in ten lines, with no lanecheck installed. Then: lanecheck check dump.h5"""

import h5py
import numpy as np

q = np.random.default_rng(0).standard_normal((5, 4, 64)).astype(np.float16)
angles = np.outer(np.arange(5), 10000 ** -(np.arange(32) / 32))
cos, sin = np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)
a, b, c, s = q[..., :32], q[..., 32:], cos[:, None], sin[:, None]
q_out = np.concatenate([a * c - b * s, b * c + a * s], axis=-1)  # your kernel

with h5py.File("dump.h5", "w") as file:
    file.attrs.update(format="lanecheck", version=1, op="rope_cache")
    file.create_group("params").attrs["pairing"] = "neox"
    file.create_group("inputs").update(q=q, cos=cos, sin=sin, positions=np.arange(5))
    file.create_group("outputs").update(q_out=q_out)
