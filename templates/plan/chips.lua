-- What each architecture offers.

---@class Chip
---@field capability integer 90 for sm_90
---@field families table<string, string[]> for each pass, in order of preference
---@field unproven string? a family that has never run on hardware, and so must be asked for or tuned
---@field target string what NVRTC compiles for, with any other family
---@field shared_bytes integer the most that one CTA may have
---@field reserved_bytes integer what the system takes of the SM's shared memory, for each CTA

local SHARED_KIB = {
  [75] = 64, [80] = 163, [86] = 99, [87] = 163, [89] = 99, [90] = 227,
  [100] = 227, [103] = 227, [110] = 227, [120] = 99, [121] = 99,
}

-- An unlisted chip runs the ampere family, within the least that any since sm_80 has.
local UNLISTED_KIB = 99

local chips = { names = {} }

---@type table<string, Chip>
chips.by_name = {}
for capability = 0, 199 do
  if SHARED_KIB[capability] or capability > 80 then
    local name, hopper = "sm_" .. capability, capability == 90
    local unproven = (capability == 100 or capability == 103) and "blackwell" or nil
    chips.names[#chips.names + 1] = SHARED_KIB[capability] and name
    chips.by_name[name] = {
      capability = capability,
      families = {
        forward = hopper and { "latent", "hopper", "ampere" } or { "ampere", unproven },
        backward = hopper and { "hopper", "ampere" } or { "ampere", unproven },
      },
      unproven = unproven,
      target = hopper and "sm_90a" or name,
      shared_bytes = (SHARED_KIB[capability] or UNLISTED_KIB) * 1024,
      reserved_bytes = capability >= 80 and 1024 or 0,
    }
  end
end

return chips
