-- Schedule fields that mean the same in every kernel family.

---@type table<string, Field>
return {
  max = {
    name = "max",
    choices = { "running", "lazy", "frozen" },
    meaning = "how each row's maximum is kept",
  },
  exp2_poly = {
    name = "exp2_poly",
    least = 0,
    most = 8,
    meaning = "of every 8 exponentials, how many are polynomials",
  },
}
