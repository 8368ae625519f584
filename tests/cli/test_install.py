"""The install tree is small, self-contained, and runs on a host with the C++ runtime of GCC 13."""

import re
import shutil
import subprocess

import pytest
from conftest import BUILD, ROOT

MAX_TREE_BYTES = 30_000_000  # Without the front ends for compiled kernels.
MAX_FRONT_END_BYTES = 4_500_000 + 2_000_000  # For PTX, and for AMD's machine code.
FRONT_END_PATH = re.compile(r"^lib/(interpose/|liblanecheck_engine|libzstd|liblz4)")
HIP_BACKEND = ("liblanecheck_hip.so", "liblanecheck_amd_probe.so")
MAX_SYMBOL_VERSIONS = {"GLIBCXX": (3, 4, 31), "CXXABI": (1, 3, 14), "GCC": (13, 0, 0)}
HOST_LIBRARY = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|libamdhip64")

pytestmark = pytest.mark.skipif(
    "LANECHECK_SANITIZE:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text(), reason="not a build to ship"
)


def read_output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    read_output("cmake", "--install", BUILD, "--prefix", directory)
    return directory


@pytest.fixture(scope="module")
def installed_binaries(prefix):
    """With the Python module, which a wheel adds to the same tree."""
    paths = [*prefix.glob("bin/*"), *prefix.glob("lib/**/*.so*"), *BUILD.glob("python/lanecheck/_core*.so")]
    assert {"lanecheck", "lanecheck-worker", "liblanecheck_emu.so"} <= {path.name for path in paths}
    return paths


def find_newer_symbol_versions(binary):
    required = re.findall(r"Name: ([A-Z]+)_([\d.]+) +Flags", read_output("readelf", "--version-info", binary))
    return [
        f"{library}_{version}"
        for library, version in required
        if library in MAX_SYMBOL_VERSIONS
        and tuple(map(int, version.split("."))) > MAX_SYMBOL_VERSIONS[library]
    ]


def test_no_binary_requires_a_newer_runtime(installed_binaries):
    newer_versions = {path.name: find_newer_symbol_versions(path) for path in installed_binaries}
    assert {name: versions for name, versions in newer_versions.items() if versions} == {}


def test_a_dynamically_linked_runtime_would_be_detected(tmp_path):
    source = tmp_path / "main.cpp"
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]
    source.write_text("void run(void (*f)()) noexcept { try { f(); } catch (int) {} }\nint main() {}\n")
    read_output(compiler, source, "-o", tmp_path / "main")
    assert "CXXABI_1.3.15" in find_newer_symbol_versions(tmp_path / "main")


def test_every_library_is_in_the_tree_or_on_every_host(prefix, installed_binaries):
    needed = {
        name
        for path in installed_binaries
        for name in re.findall(r"\(NEEDED\).*\[(.*)\]", read_output("readelf", "--dynamic", path))
    }
    bundled = {name for name in needed if not HOST_LIBRARY.match(name)}
    assert bundled and [name for name in bundled if not any(prefix.glob(f"lib/**/{name}"))] == []
    assert [name for name in bundled if re.search("curl|ssl|crypto|tls|krb|gssapi|ldap|sasl", name)] == []


def test_the_tree_is_small(prefix):
    files = [path for path in prefix.rglob("*") if path.is_file() and path.name not in HIP_BACKEND]
    front_end_files = [path for path in files if FRONT_END_PATH.search(str(path.relative_to(prefix)))]
    assert sum(path.stat().st_size for path in files if path not in front_end_files) <= MAX_TREE_BYTES
    assert sum(path.stat().st_size for path in front_end_files) <= MAX_FRONT_END_BYTES


def test_the_cuda_backend_has_code_for_sm80_and_later(prefix):
    library = prefix / "lib/liblanecheck_cuda.so"
    if not library.exists() or not shutil.which("cuobjdump"):
        pytest.skip("no CUDA backend or no cuobjdump")
    images = set(re.findall(r"sm_\d+\.\w+", read_output("cuobjdump", "--list-elf", "--list-ptx", library)))
    assert images >= {"sm_80.cubin", "sm_90.cubin", "sm_90.ptx"}


@pytest.mark.skipif(not shutil.which("g++-12"), reason="no g++-12")
def test_older_compiler_reports_single_line_error(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", "-DCMAKE_CXX_COMPILER=g++-12"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode != 0
    assert process.stderr.count("CMake Error") == 1
    assert re.search(r"requires GCC 16 or later, but .*g\+\+-12 is GNU 12", process.stderr)
