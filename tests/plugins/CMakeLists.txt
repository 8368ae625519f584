# Mock plugins and backends for tests/cli.
foreach(name four_gpus faulty_plugin)
  add_library(${name} MODULE ${name}.cpp)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

lanecheck_add_emu_plugin(accesses SOURCES accesses.cu)
