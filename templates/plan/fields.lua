-- Schedule fields that several families or passes share.

---@type table<string, Field>
return {
  block_n = { name = "block_n", least = 16, most = 256, step = 16, meaning = "keys in a tile" },
  q_registers = { name = "q_registers", least = 0, most = 256, step = 16, meaning = "columns of Q held in registers" },
  exp2_poly = { name = "exp2_poly", least = 0, most = 8, meaning = "of every 8 exponentials, how many are cubics" },
  decode = { name = "decode", choices = { "off", "on" }, meaning = "grouped heads share a block; keys can be split" },
  ctas = { name = "ctas", least = 1, most = 4, meaning = "CTAs that must fit on an SM together" },
  mma_k = { name = "mma_k", least = 8, most = 16, step = 8, meaning = "depth of one MMA" },
  copies = { name = "copies", choices = { "async", "plain" }, meaning = "cp.async, or through registers" },
  l2_mib = { name = "l2_mib", least = 1, most = 64, meaning = "K and V that causal blocks keep in L2 together" },
}
