// Times the nodes that ask for it, for the report on a calibration.
#pragma once

#include <map>
#include <string>

namespace mkl {

// A node with this string attribute adds the time of each run to that name.
constexpr char kClockAttribute[] = "_mkl_clock";

void AddTime(const std::string& name, int64_t nanoseconds);
// Returns the times that have been added since the last call.
std::map<std::string, int64_t> TakeTimes();

}  // namespace mkl
