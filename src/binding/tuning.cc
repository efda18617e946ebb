// The tuner's table. An entry is the fields of its key, then its variant.
#include "gemm/tuning.h"

#include "binding/call.h"

namespace tuning = octavo::gemm::tuning;

OCTAVO_BIND(tuning_turn_on, "autotune") { call.give(tuning::turn_on(call.flag("on")) ? 1 : 0); }

OCTAVO_BIND(tuning_is_on, "autotune") { call.give(tuning::is_on() ? 1 : 0); }

OCTAVO_BIND(tuning_room, "autotune") {
  call.give(static_cast<int64_t>(tuning::Table::kCapacity - tuning::table().size()));
}

OCTAVO_BIND(tuning_clear, "clear_tuning") { tuning::table().clear(); }

// Returns whether there was room.
OCTAVO_BIND(tuning_set, "load_tuning") {
  tuning::Key key{};
  for (int32_t& field : key) field = call.int32("key");
  call.give(tuning::table().set(key, call.int32("variant")) ? 1 : 0);
}

// One a line.
OCTAVO_BIND(tuning_entries, "save_tuning") {
  std::string text;
  for (const auto& [key, variant] : tuning::table().entries()) {
    for (const int32_t field : key) text += std::to_string(field) + " ";
    text += std::to_string(variant) + "\n";
  }
  call.give(text);
}

// Their names, one a line.
OCTAVO_BIND(tuning_variants, "autotune") {
  std::string text;
  for (const char* name : tuning::variant_names()) text += std::string(name) + "\n";
  call.give(text);
}
