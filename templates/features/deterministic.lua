-- The backward pass repeats bit for bit.

---@type Feature
return { orders_sums = true }
