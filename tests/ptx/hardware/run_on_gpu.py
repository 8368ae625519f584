"""Runs the cases on an sm90 GPU, and writes each one's output, or its error, to a directory.

The directory also receives digests.txt, for tests/data/h100/ptx_matrix.txt.

Usage: run_on_gpu.py OUTPUT_DIRECTORY
"""

import ctypes
import multiprocessing
import sys
from pathlib import Path

import corpus


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function, *arguments):
        if status := getattr(self.library, function)(*arguments):
            raise RuntimeError(f"{function} returned {status}")

    def upload_bytes(self, data):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(len(data)))
        self.call("cuMemcpyHtoD_v2", address, data, ctypes.c_size_t(len(data)))
        return address

    def run_case(self, case):
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), case.format_ptx().encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, b"test")
        buffers = [self.upload_bytes(case.input), self.upload_bytes(case.output)]
        for description in case.tensor_maps:
            encoded = description.encode(
                self.library.cuTensorMapEncodeTiled, buffers[description.is_output].value
            )
            address = ctypes.c_uint64(buffers[0].value + description.map_offset)
            self.call("cuMemcpyHtoD_v2", address, encoded, ctypes.c_size_t(128))
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, buffers))
        self.call(
            "cuLaunchKernel",
            function,
            case.block_count,
            1,
            1,
            case.thread_count,
            1,
            1,
            0,
            None,
            arguments,
            None,
        )
        self.call("cuCtxSynchronize")
        output = ctypes.create_string_buffer(len(case.output))
        self.call("cuMemcpyDtoH_v2", output, buffers[1], ctypes.c_size_t(len(case.output)))
        return output.raw


def list_pending(cases, output_directory):
    return [
        case
        for case in cases
        if not any((output_directory / f"{case.name}.{suffix}").exists() for suffix in ("bin", "error"))
    ]


def run_until_error(cases, output_directory):
    """A device fault invalidates the process's context, so the first error ends the process."""
    driver = None
    for case in cases:
        error_path = output_directory / f"{case.name}.error"
        error_path.write_text("the process ended")
        driver = driver or Driver()
        try:
            (output_directory / f"{case.name}.bin").write_bytes(driver.run_case(case))
        except RuntimeError as error:
            error_path.write_text(str(error))
            print(case.name, error, flush=True)
            return
        error_path.unlink()


def run_in_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def run_shard(cases, output_directory):
    while pending := list_pending(cases, output_directory):
        run_in_process(run_until_error, pending, output_directory).join()


def record_encodings(output_directory):
    encodings = corpus.encode_descriptions(Driver().library.cuTensorMapEncodeTiled)
    (output_directory / f"{corpus.ENCODINGS_NAME}.bin").write_bytes(encodings)


def main(output_directory):
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    cases = list(corpus.generate_cases())
    shard_count = 6
    processes = [
        run_in_process(run_shard, cases[i::shard_count], output_directory) for i in range(shard_count)
    ]
    for process in [*processes, run_in_process(record_encodings, output_directory)]:
        process.join()
    with open(output_directory / "digests.txt", "w") as file:
        for name in [*(case.name for case in cases), corpus.ENCODINGS_NAME]:
            path = output_directory / f"{name}.bin"
            error = None if path.exists() else path.with_suffix(".error").read_text()
            if error is not None and not error.startswith("cuCtxSynchronize"):
                sys.exit(f"{name} did not run: {error}")
            print(
                name, corpus.compute_digest(path.read_bytes()) if error is None else corpus.FAULT, file=file
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
