-- Writes launch records. docs/packs.md gives their form.
local keys = require("plan.key")
local params = require("plan.params")

---@class Record
---@field lines string[]
---@field overlap boolean? launches may start before their predecessor ends
local Record = { HELPER_THREADS = 256, MERGED_ROWS = 16, MOST_TRACKS = 512 }
Record.__index = Record

---@param overlap boolean?
---@return Record
function Record.new(overlap)
  return setmetatable({ lines = {}, overlap = overlap }, Record):add("params bytes=%d", params.bytes)
end

---@param format string
---@param ... any
---@return Record
function Record:add(format, ...)
  self.lines[#self.lines + 1] = format:format(...)
  return self
end

---@param format string
---@param ... any
---@return Record
function Record:launch(format, ...)
  return self:add("launch %s%s", format:format(...), self.overlap and " overlap=1" or "")
end

---A small kernel, with a word of shared memory for each thread.
---@param entry string
---@param grid string
---@return Record
function Record:helper(entry, grid)
  return self:launch("entry=%s grid=%s threads=%d shared=%d", entry, grid, self.HELPER_THREADS, 4 * self.HELPER_THREADS)
end

---@param entry string
---@param condition string?
---@return Record
function Record:merge(entry, condition)
  return self:helper(entry, ("per_rows block_m=%d%s"):format(self.MERGED_ROWS, condition or ""))
end

---@param tensor string
---@param rows integer
---@return Record
function Record:map(tensor, rows)
  return self:add("map tensor=%s columns=64 rows=%d swizzle=128", tensor, rows)
end

---What flasht_check_sequences finds follows the first 32 bytes.
---@param key Key
---@param bytes integer
---@param rule "fixed"|"if_queued"
---@return Record
function Record:workspace(key, bytes, rule)
  if key.ragged or key.paged then
    return self:add("workspace rule=per_sequence bytes=40 each=%d", key.paged and 8 or 4)
  end
  return bytes > 0 and self:add("workspace rule=%s bytes=%d", rule, bytes) or self
end

---@param schedule Schedule
---@param packed boolean
---@param slices integer
---@return Record
function Record:tiling(schedule, packed, slices)
  return self:add("tiling rows=%d keys=%d packed=%d slices=%d resident=%d",
    schedule.block_m, schedule.block_n, packed and 1 or 0, slices, schedule.ctas or 1)
end

---@param layout TiledLayout
function Record:lists(layout)
  if layout.bits_bytes then
    self:add("bits bytes=%d", layout.bits_bytes)
  end
  if layout.has_tile_lists then
    self:launch("entry=flasht_list_tiles grid=per_list threads=%d shared=%d", layout.listers, 16 * layout.listers)
  end
end

---The first kernel of a call that may have a plan. The sizes are those of forward/line/.
---@param layout TiledLayout
function Record:plan(layout)
  local cut_bytes = 16 * (self.MOST_TRACKS + 1)
  self:add("plan bytes=%d each=12 tracks=%d", 72 + cut_bytes, self.MOST_TRACKS)
  self:launch("entry=flasht_check_sequences grid=per_sm when=%s threads=%d shared=%d",
    layout.checked and "checking" or "planning", self.HELPER_THREADS, 4 * self.HELPER_THREADS + cut_bytes)
end

---The workspace and the tiling, with which every forward record begins.
---@param key Key
---@param schedule Schedule
---@param layout TiledLayout
---@param workspace_bytes integer
---@return Record
function Record.begin_forward(key, schedule, layout, workspace_bytes)
  local record = Record.new(layout.overlap)
  record:workspace(key, key.instrument and 32 or workspace_bytes, key.instrument and "fixed" or "if_queued")
  return record:tiling(schedule, layout.packs_heads, layout.slices)
end

---The main kernel, between the small ones that its features need.
---@param key Key
---@param schedule Schedule
---@param layout TiledLayout
---@param grid string
---@return string[]
function Record:finish_forward(key, schedule, layout, grid)
  if layout.plans then
    self:plan(layout)
  elseif layout.checked then
    self:helper("flasht_check_sequences", "per_sm when=" .. (layout.may_check_late and "checking" or "writing"))
  end
  for _, feature in ipairs(key.features:with("launches")) do
    feature.launches(self)
  end
  if layout.transposes_ahead then
    self:add("transposed_v rows=%d", schedule.v_ahead)
    self:launch("entry=flasht_transpose_v grid=per_key_tile when=transposing threads=%d shared=%d",
      32 * layout.reformatters, layout.value_chunks * 128 * 128 + 8)
  end
  self:lists(layout)
  self:launch("entry=%s grid=%s block_m=%d threads=%d shared=%d",
    keys.symbol(key), grid, schedule.block_m // (layout.halves_blocks and 2 or 1), layout.threads, layout.shared.used)
  if layout.may_check_late then
    self:helper("flasht_check_sequences", "per_sm when=checking_late")
  end
  if layout.packs_heads then
    self:merge("flasht_merge_splits", " when=splitting")
  end
  if layout.plans then
    self:helper("flasht_merge_pieces", ("per_track block_m=%d"):format(self.MERGED_ROWS))
  end
  return self.lines
end

return Record
