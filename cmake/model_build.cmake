# Writes model_build.cpp, with a hash of SOURCES. A golden made by other sources is stale.
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 build "${hashes}")
string(SUBSTRING ${build} 0 16 build)
file(WRITE model_build.cpp "#include <string_view>
namespace lanecheck {
std::string_view model_build() { return \"${build}\"; }
}
")
