-- Each sequence has its own lengths. work/ reads them.

---@type Feature
return { uses_workspace = true, schedule = { deal = "dynamic", v_ahead = 0 } }
