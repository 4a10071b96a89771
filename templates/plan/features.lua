-- Finds the feature modules that are on for a key, and tells shared code what they do.
--
-- Every .lua file under features/ is one. It returns a Feature, which is on when the key has the file's name as a word.
-- Or it returns a function that takes the key, and gives a Feature if it is on.
local refusal = require("plan.refusal")
local schedules = require("plan.schedule")

---@alias Number {name: string, value: string}

---Expressions are CUDA, and may use `params`.
---@class Feature
---@field name string? set from the file's name
---@field per_sequence Number[]? integers for `sequence`, from `q_length`, `kv_length` and `position`
---@field first_key string? the first key that a row sees, from `row`, `position` and `sequence`; it never falls
---@field end_key string? one past the last, likewise
---@field first_row string? the first row that sees `key`; it saves the backward pass a search
---@field most_keys string? that a row sees, from `sequence`, where its range slides along with it
---@field triangular boolean? later rows see more keys, so the longest blocks should go first
---@field mask string? a Mask (work/byte_masks.cu), or a struct with the same `classify` and `hide`
---@field mask_type string? a template that defines such a struct
---@field fine_mask boolean? a whole warp should classify each tile
---@field computes_mask boolean? its struct has `save_bits` too, so that the main kernel need not compute them again
---@field first_hooked_key string? from `sequence`: its hook on_edge may hide the keys from there on
---@field score string? the new score, from `score`, `distance` (position - key), `gain` and those of `per_head`
---@field derivative string|boolean? of that, from the new `score`, and without the scale; true if hooks apply it
---@field per_head Number[]? floats that depend on the batch and head of `query`
---@field adds boolean? it adds to a score, which it first multiplies by `gain`
---@field weight_gain string? it drops weights, and the rest are multiplied by this
---@field reads_gradients boolean? its hooks see dS before the derivatives
---@field scales_output boolean? its hook on_output may do so at any tile
---@field changes_results boolean? it has the hook on_result
---@field orders_sums boolean? dQ is added up in a fixed order
---@field isolates_rows boolean? no row's arithmetic may depend on another's
---@field caps_lengths boolean? its tensors limit how long a sequence can be
---@field uses_workspace boolean? results depend on what the workspace holds
---@field helpers string? the text of a template: what its expressions call
---@field hooks string? a template that defines its struct of hooks (features/hooks.cu)
---@field kernels string[]? templates of small kernels that run before the main one
---@field launches (fun(record: Record))? their launches
---@field schedule Schedule? what it prefers, in the families that have those fields
---@field pins (fun(family: string): Schedule)? fields that neither presets, tuning nor overrides may change
---@field most_rows integer? in a block, unless overrides ask for more
---@field registers number? that it needs for each of a thread's scores
---@field check (fun(schedule: Schedule))? refuses the schedules under which it would be wrong

local FIELDS = {}
for name in ([[per_sequence first_key end_key first_row most_keys triangular mask fine_mask score derivative per_head
  adds weight_gain reads_gradients changes_results orders_sums caps_lengths uses_workspace helpers hooks kernels
  launches schedule most_rows registers check first_hooked_key isolates_rows pins mask_type
  computes_mask scales_output]]):gmatch("%S+") do
  FIELDS[name] = true
end

-- The order in which features act on a score or a result. Those not named here follow, by name.
local ORDER = { descales = 1, quantize = 2, softcap = 3, score_mod = 4, alibi = 5, bias = 6, block_mask = 7, mask = 8 }

---@class Features
---@field on Feature[]
---@field have table<string, boolean> whether any of them has this field
local Features = {}
Features.__index = Features

---@param path string
---@param key Key
---@return Feature?
local function load_feature(path, key)
  local name, module = path:match("([^/]+)%.lua$"), require((path:gsub("%.lua$", ""):gsub("/", ".")))
  assert(name:find("^%l[%l%d_]*$"), path .. " must be named in small letters, digits and _")
  assert(type(module) == "table" or type(module) == "function", path .. " must return a table or a function")
  local given = type(module) == "function" and module(key) or type(module) == "table" and key[name] and module
  if not given then
    return nil
  end
  local feature = { name = name }
  for field, value in pairs(given) do
    assert(FIELDS[field], ("%s: '%s' is no field of a feature"):format(path, field))
    feature[field] = value
  end
  return feature
end

---@param key Key
---@return Features
function Features.of(key)
  local on, have = {}, {}
  for _, path in ipairs(list_templates("features/")) do
    on[#on + 1] = path:find("%.lua$") and load_feature(path, key) or nil
  end
  table.sort(on, function(a, b)
    local first, second = ORDER[a.name] or math.huge, ORDER[b.name] or math.huge
    return first < second or first == second and a.name < b.name
  end)
  local features = setmetatable({ on = on, have = have }, Features)
  for field in pairs(FIELDS) do
    have[field] = #features:with(field) > 0
  end
  have.range, have.modifier = have.first_key or have.end_key, have.score or have.adds
  setmetatable(have, {
    __index = function(_, field)
      error(("'%s' is no field of a feature"):format(field), 2)
    end,
  })
  return features
end

---@param field string
---@return Feature[]
function Features:with(field)
  local found = {}
  for _, feature in ipairs(self.on) do
    found[#found + 1] = feature[field] and feature or nil
  end
  return found
end

---@param field string one that holds a list
---@return any[] those lists, joined
function Features:all(field)
  local joined = {}
  for _, feature in ipairs(self:with(field)) do
    table.move(feature[field], 1, #feature[field], #joined + 1, joined)
  end
  return joined
end

---@param plainer Features
---@return Features those that `plainer` lacks, without `have`
function Features:beyond(plainer)
  local known, further = {}, {}
  for _, feature in ipairs(plainer.on) do
    known[feature.name] = true
  end
  for _, feature in ipairs(self.on) do
    further[#further + 1] = not known[feature.name] and feature or nil
  end
  return setmetatable({ on = further }, Features)
end

---@return Schedule
function Features:schedule()
  local wanted = {}
  for _, feature in ipairs(self:with("schedule")) do
    wanted = schedules.merge(wanted, feature.schedule)
  end
  return wanted
end

---@param family string
---@param overrides Schedule
---@return Schedule those with the pinned fields, or a refusal
function Features:pin(family, overrides)
  for _, feature in ipairs(self:with("pins")) do
    local pins, broken = feature.pins(family), {}
    for name, value in pairs(pins) do
      local given = overrides[name] or value
      local is_kept = given == value or value == "tensor" and (given == "ones" or given == "mma")
      broken[#broken + 1] = not is_kept and name .. "=" .. value or nil
    end
    table.sort(broken)
    if broken[1] then
      refusal.raise("%s needs %s", feature.name, table.concat(broken, " "))
    end
    overrides = schedules.merge(pins, overrides)
  end
  return overrides
end

---@param rows integer
---@return boolean
function Features:suit_blocks_of(rows)
  for _, feature in ipairs(self:with("most_rows")) do
    if rows > feature.most_rows then
      return false
    end
  end
  return true
end

---Features act one after another, so the hungriest counts.
---@param scores integer that a thread holds
---@return integer
function Features:registers(scores)
  local most = 0
  for _, feature in ipairs(self:with("registers")) do
    most = math.max(most, math.floor(feature.registers * scores))
  end
  return most
end

return Features
