"""Turns the loop-free PTX of a small Triton kernel into C++ that calls the emulator.

It knows nothing of tcgen05's layouts.
"""

import re

PRELUDE = """
#include <string.h>
#include "tests/emulator/primitives.h"
using u32 = uint32_t;
using u64 = uint64_t;
static float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
static u32 pack(bool bf16, u32 high, u32 low) {
  return emu_from_float(bf16, as_float(high)) << 16 | emu_from_float(bf16, as_float(low));
}
extern "C" void kernel(const u64 *params) {
  u32 r[4096], p[64], words[128];
  u64 rd[4096];
  uint16_t rs[1024];
"""

# By the start of the opcode. Triton leaves out tcgen05's fences, so they go with each barrier.
STATEMENTS = {
    "mov": "{0} = {1}",
    "cvt.u64.u32": "{0} = {1}",
    "add": "{0} = {1} + {2}",
    "and": "{0} = {1} & {2}",
    "or": "{0} = {1} | {2}",
    "xor": "{0} = {1} ^ {2}",
    "shl": "{0} = u64({1}) << {2}",
    "shr.u": "{0} = {1} >> {2}",
    "mul.wide.u32": "{0} = u64({1}) * {2}",
    "mad.wide.u32": "{0} = u64({1}) * {2} + {3}",
    "bfe.u32": "{0} = {1} >> {2} & (1 << {3}) - 1",
    "bfe.s32": "{0} = int({1} << 32 - {2} - {3}) >> 32 - {3}",
    "selp": "{0} = {3} ? {1} : {2}",
    "setp.eq": "{0} = {1} == {2}",
    "setp.ne": "{0} = {1} != {2}",
    "setp.lt.u32": "{0} = {1} < {2}",
    "cvt.rn.f16x2": "{0} = pack(false, {1}, {2})",
    "cvt.rn.bf16x2": "{0} = pack(true, {1}, {2})",
    "cvt.rn.satfinite.e4m3x2": "{0} = emu_e4m3_from_float(as_float({1})) << 8 | emu_e4m3_from_float(as_float({2}))",
    "ld.param": "{0} = {1}",
    "ld.shared.b32": "emu_shared_load({1}, &{0}, 4)",
    "ld.global.v": "memcpy(words, emu_global({1}, 4 * {count}), 4 * {count})",
    "st.global.v4": "memcpy(emu_global({0}, 16), words, 16)",
    "st.shared.v": "emu_shared_store({0}, words, 4 * {count})",
    "ldmatrix.sync.aligned.m8n8.x4.shared": "emu_load_matrices({1}, false, words)",
    "shfl.sync.idx": '{0} = emu_exchange("shfl", {1})[{2}]',
    "elect.sync": 'emu_exchange("elect", 0), {1} = emu_thread_index() % 32 == 0',
    "bar.sync": "emu_tensor_fence(false), emu_barrier({0}, 0, true), emu_tensor_fence(true)",
    "bra": "goto {0}",
    "ret": "return",
    "fence.proxy.async": "emu_fence_async_proxy()",
    "mbarrier.init": "emu_mbarrier_init({0}, {1})",
    "mbarrier.inval": "emu_mbarrier_invalidate({0})",
    "mbarrier.try_wait": "emu_mbarrier_wait({1}, {2})",
    "tcgen05.alloc": "emu_tensor_allocate({0}, {1})",
    "tcgen05.relinquish": "emu_tensor_relinquish()",
    "tcgen05.dealloc": "emu_tensor_free({0}, {1})",
    "tcgen05.commit": "emu_tensor_commit({0})",
    "tcgen05.wait::st": "emu_tensor_await(true)",
    "tcgen05.wait::ld": "",  # at the load, since its registers are copied there
    "tcgen05.mma": "emu_tensor_operands m = {{{0}, {1}, {2}, {3}, {narrow}, {a_in_cells}, !!{4}}}; emu_tensor_mma(&m)",
    "tcgen05.st": "emu_tensor_move m = {{{shape}, {0}, {count}, words, {split}}}; emu_tensor_store(&m)",
    "tcgen05.ld": "emu_tensor_move m = {{{shape}, {1}, {count}, words, {split}}}; "
    "emu_tensor_load(&m); emu_tensor_await(0)",
}


def _expression(operand):
    operand = re.sub(r"%(rd|rs|r|p)(\d+)", r"\1[\2]", operand.strip("[] "))
    operand = re.sub(r"\w+_param_(\d+)", r"params[\1]", operand).replace("$", "")
    return operand.replace("%tid.x", "emu_thread_index()").replace("global_smem", "EMU_SHARED_BASE")


def _statement(opcode, text):
    raw = re.findall(r"\{.*?\}|\[.*?\]|[^\s,|]+", text)
    vector = [_expression(word) for part in raw if part[0] == "{" for word in part.strip("{}").split(",")]
    operands, writes_vector = [_expression(part) for part in raw], text.startswith("{")
    if opcode.startswith("mov") and vector:
        bits = int(opcode[-2:]) // 2
        if writes_vector:
            return f"{vector[0]} = {operands[1]}, {vector[1]} = {operands[1]} >> {bits}"
        return f"{operands[0]} = {vector[0]} | u64({vector[1]}) << {bits}"
    template = next(template for start, template in STATEMENTS.items() if opcode.startswith(start))
    action = template.format(
        *operands,
        narrow=int("f8f6f4" in opcode),
        a_in_cells=int(text.count("[") == 2),
        shape="EMU_" + "".join(opcode.upper().split(".")[4:5]),
        count=len(vector),
        split=next((part for part in raw if part.isdigit()), 0),
    )
    if writes_vector:
        return "; ".join([action, *(f"{name} = words[{i}]" for i, name in enumerate(vector))])
    return "; ".join([*(f"words[{i}] = {name}" for i, name in enumerate(vector)), action])


def translate(ptx):
    lines = []
    for line in ptx.partition(".reqntid")[2].partition(".section")[0].splitlines()[1:]:
        line = line.partition("//")[0].strip()
        if re.fullmatch(r"\$\w+:", line):
            lines.append(line[1:] + ";")
        elif found := re.fullmatch(r"(?:@(%p\d+)\s+)?([a-z][\w.:]+)\s*(.*);", line):
            condition, opcode, text = found.groups()
            lines.append(f"if ({_expression(condition or '1')}) {{ {_statement(opcode, text)}; }}")
    return PRELUDE + "\n".join(lines) + "\n}\n"
