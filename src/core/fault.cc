#include "core/fault.h"

#include <string>

#include "octavo/error.h"

namespace octavo {
namespace {

struct Words {
  const char* item;
  const char* quantity;
};

Words words_for(FaultKind kind) {
  switch (kind) {
    case FaultKind::kQueryOffset: return {"request", "its offset in qo_indptr"};
    case FaultKind::kQueryLength: return {"request", "its number of queries"};
    case FaultKind::kQueryRows: return {"request", "the rows that the plan needs of q"};
    case FaultKind::kKvOffset: return {"request", "its offset in kv_indptr"};
    case FaultKind::kKvLength: return {"request", "its KV length"};
    case FaultKind::kLastPageLength: return {"request", "the length of its last page"};
    case FaultKind::kGlobalLength: return {"request", "its global KV length"};
    case FaultKind::kMaskSize: return {"request", "the entries that it needs of the mask"};
    case FaultKind::kScaleSign: return {"KV head", "the sign of its logit scale"};
    case FaultKind::kTableRank: return {"request", "the axes of page_table, as planned,"};
    case FaultKind::kTableIndex: return {"request", "its place in page_table"};
    case FaultKind::kPageId: return {"request", "each page id"};
    case FaultKind::kSlot: return {"token", "its slot"};
    case FaultKind::kBatchIndex: return {"token", "its batch index"};
    case FaultKind::kPosition: return {"token", "its position"};
    case FaultKind::kRotaryPosition: return {"token", "its position in the cos/sin table"};
    case FaultKind::kTokenOffset: return {"request", "its offset in indptr"};
    case FaultKind::kScoreRow: return {"row", "its entry in indices"};
    case FaultKind::kDraftToken: return {"request", "each draft token"};
    case FaultKind::kWindowStart: return {"row", "its start"};
    case FaultKind::kWindowLength: return {"row", "its length"};
    case FaultKind::kWindowOffset: return {"row", "its offset"};
    case FaultKind::kTableRow: return {"row", "its row of page_table"};
    case FaultKind::kTableStart: return {"row", "its start in page_table"};
    case FaultKind::kSegmentBits: return {"segment", "its bounds in indptr"};
    case FaultKind::kSegmentBytes: return {"segment", "its bounds in out_indptr"};
    case FaultKind::kGroupOffset: return {"group", "its bounds in offsets"};
    case FaultKind::kWeightId: return {"group", "its weight id"};
    case FaultKind::kGroupLength: return {"group", "its length"};
    case FaultKind::kExpertId: return {"token", "each expert id"};
  }
  return {"item", "its value"};
}

}  // namespace

void throw_fault(const FaultRecord& record) {
  const Fault& fault = record.first;
  const Words words = words_for(fault.kind);
  std::string text = std::string(record.op) + ": " + words.item + " " + std::to_string(fault.item) +
                     ": " + words.quantity + " must be from " + std::to_string(fault.low) + " to " +
                     std::to_string(fault.high) + ", got " + std::to_string(fault.found);
  if (record.count > 1) text += " (the first of " + std::to_string(record.count) + " faults)";
  throw Error(Error::Kind::kValue, text);
}

}  // namespace octavo
