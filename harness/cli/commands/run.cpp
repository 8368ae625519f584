#include <omp.h>

#include "harness/cli/commands.h"
#include "harness/program/program_run.h"

namespace lanecheck {

ExitStatus run_program_command(const ProgramOptions& options) {
  return static_cast<ExitStatus>(run_program(
      {options.installation, options.command, options.target, options.capture_path, omp_get_max_threads()}));
}

}  // namespace lanecheck
