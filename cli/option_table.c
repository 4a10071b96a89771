#include "cli/option_table.h"

#include <stdio.h>

enum { MANY = PACK | TUNE, KERNEL = EMIT | MANY | RUN, SIZED = RUN | TUNE, EVERY = KERNEL | INSPECT | DOCTOR | DRAW };
enum { DRAWN = KERNEL | DRAW };

const option_entry OPTIONS[OPTION_COUNT] = {
    [ARCH] = {"arch", " ARCH", DRAWN, 0, "such as sm_90 (the default), or native for this machine's"},
    [HEAD_DIM] = {"head-dim", " N", DRAWN, 0, "a multiple of 8 up to 576 (default 128)"},
    [VALUE_DIM] = {"value-dim", " N", KERNEL, 0, "V's head dimension, if it differs: up to 512"},
    [DTYPE] = {"dtype", " TYPE", KERNEL, 0, "fp16, bf16 (the default), or e4m3 with a bf16 output"},
    [E4M3] = {"e4m3", "[=kv]", KERNEL, 0, "q, k and v, or k and v alone, are e4m3, and the rest is of --dtype"},
    [BLOCK_DESCALES] = {"block-descales", "", KERNEL, 0, "e4m3 descales for each 128 rows, and not only for each head"},
    [QUANTIZE] = {"quantize", "", KERNEL, 0, "turn 16-bit q, k and v into e4m3 first"},
    [CAUSAL] = {"causal", "[=ALIGNMENT]", DRAWN, 0, "causal mask: bottom-right (the default) or top-left"},
    [NO_CAUSAL] = {"no-causal", "", KERNEL, 0, "no mask"},
    [WINDOW] = {"window", " LEFT[:RIGHT]", DRAWN, 0, "keys kept on each side of a row's own; -1 is unbounded"},
    [CHUNK] = {"chunk", " N", DRAWN, 0, "a row sees only its own chunk of N keys"},
    [SOFTCAP] = {"softcap", " X", KERNEL, 0, "cap scores at X with tanh"},
    [ALIBI] = {"alibi", "", KERNEL, 0, "a bias by distance, with a slope for each head"},
    [SINKS] = {"sinks", "", KERNEL, 0, "a sink logit for each head"},
    [RAGGED] = {"ragged", "", KERNEL, 0, "sequences of their own lengths; `run` spreads them evenly up to --seqlen"},
    [DROPOUT] = {"dropout", " RATE", KERNEL, 0, "drop this share of the weights"},
    [MASK] = {"mask", "", KERNEL, 0, "a boolean for each score"},
    [BLOCK_MASK] = {"block-mask", "", KERNEL, 0, "a boolean for each block of scores"},
    [BIAS] = {"bias", "[=fp32]", KERNEL, 0, "a number added to each score, of the inputs' dtype or float32"},
    [MASK_MOD] = {"mask-mod", " MOD", DRAWN, 0, "a mask of your own, as its text or a .lua file"},
    [SCORE_MOD] = {"score-mod", " MOD", KERNEL, 0, "a score modifier of your own, likewise"},
    [CACHE] = {"cache", "", KERNEL, 0, "K and V are a cache, with its lengths on the device"},
    [PAGE_SIZE] = {"page-size", " N", KERNEL, 0, "a cache in pages of N keys"},
    [INVARIANT] = {"invariant", "", KERNEL, 0, "a row's bits depend neither on its batch nor on where a prompt is cut"},
    [DRAFT_MASK] = {"draft-mask", "", KERNEL, 0, "a cache, and a mask over its last keys, one for each query"},
    [LATENT] = {"latent", "", KERNEL, 0, "a cache whose V is the first --value-dim columns of K"},
    [QV] = {"qv", "", KERNEL, 0, "a latent cache, and the same columns of q in a tensor of their own"},
    [APPEND] = {"append", "", RUN, 0, "a cache whose last keys, one for each query, are new"},
    [ROTARY] = {"rotary", "", RUN, 0, "append, and turn the new keys and the queries"},
    [SPLITS] = {"splits", " N", RUN, 0, "blocks that share a sequence's keys (default: as levels the work)"},
    [PASS] = {"pass", " PASS", KERNEL, 0, "forward (the default), backward or merge"},
    [BIAS_GRADIENT] = {"bias-gradient", "", KERNEL, 0, "a bias, and its gradient in the backward pass"},
    [TABLE_GRADIENTS] = {"table-gradients", "", KERNEL, 0, "the gradients of --score-mod's tables"},
    [DETERMINISTIC] = {"deterministic", "", KERNEL, 0, "a backward pass that repeats bit for bit"},
    [SHAPE] = {"shape", " CLASS", EMIT | MANY, 0, "the lengths to schedule for: long, short, decode or mixed"},
    [BLOCK_SIZE] = {"block-size", " ROWSxKEYS", DRAWN, 0, "tile sizes, such as 128x64"},
    [SET] = {"set", " NAME=VALUE", KERNEL, 0, "override a schedule field; `flasht emit --plan` lists them"},
    [TUNING] = {"tuning", " TABLE", KERNEL | DOCTOR, 0, "follow this tuning table, as FLASHT_TUNING does"},
    [PLAN] = {"plan", "", KERNEL, 0, "only print the schedule with its budgets, or the candidates for tuning"},
    [CUBIN] = {"cubin", "", EMIT, 0, "compile it, and write the machine code to -o FILE"},
    [PARAMS_HEADER] = {"params-header", "", EMIT, 0, "print the C header of the kernel parameters"},
    [LIST] = {"list", " FILE", MANY, 0, "take the kernels that it names; give it once for each file"},
    [OUTPUT] = {"output", " FILE", EMIT | MANY | DRAW, 'o', "where to write; except for `tune`, - is standard output"},
    [JOBS] = {"jobs", " N", MANY, 'j', "compilers to run at once (default: one for each core)"},
    [NO_PLAIN] = {"no-plain", "", PACK, 0, "leave out the kernels that FLASHT_PLAIN=1 rolls back to"},
    [BUDGET] = {"budget", " TIME", TUNE, 0, "stop after 90s, 10m (the default) or 2h; the same command resumes"},
    [TIMEOUT] = {"timeout", " TIME", TUNE, 0, "after which a kernel counts as hung (default 20s)"},
    [CANDIDATES] = {"candidates", " N", TUNE, 0, "try only the first N of each key's, at least 3"},
    [WORK] = {"work", " DIRECTORY", TUNE, 0, "for compiled candidates and results so far (default: TABLE.work)"},
    [COMPILE_ONLY] = {"compile-only", "", TUNE, 0, "fill the work directory, for a machine with the GPU to measure"},
    [BATCH] = {"batch", " N", SIZED, 0, "(default for `run`: 2)"},
    [HEADS] = {"heads", " N", SIZED, 0, "query heads (default for `run`: 16)"},
    [KV_HEADS] = {"kv-heads", " N", SIZED, 0, "key and value heads (default: as many)"},
    [SEQLEN] = {"seqlen", " N", SIZED | DRAW, 0, "query length, such as 4096 or 4k (the default for `run` and `draw`)"},
    [KV_SEQLEN] = {"kv-seqlen", " N", SIZED | DRAW, 0, "key length (default: the same)"},
    [SCALE] = {"scale", " X", RUN, 0, "(default: 1 / sqrt(head dimension))"},
    [SEED] = {"seed", " N", RUN, 0, "of the random inputs (default 0)"},
    [HELP] = {"help", "", EVERY, 'h', "print this"},
};

void print_options(command_id command) {
  for (int id = 0; id < OPTION_COUNT; id++) {
    if (!(OPTIONS[id].commands & (int)command)) continue;
    char letter[8] = "", usage[64];
    if (OPTIONS[id].letter) snprintf(letter, sizeof letter, "-%c, ", OPTIONS[id].letter);
    snprintf(usage, sizeof usage, "%s--%s%s", letter, OPTIONS[id].name, OPTIONS[id].value);
    printf("  %-24s %s\n", usage, OPTIONS[id].help);
  }
}
