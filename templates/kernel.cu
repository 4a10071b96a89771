@local body = include(plan.family.template)
@local dimensions = ("head dimension %d, value dimension %d"):format(key.head_dim, key.value_dim)
// FlashT attention, ${key.pass}: ${key.dtype}, ${table.concat({ dimensions, table.unpack(key.words) }, ", ")}.
// Generated; edit the templates instead. Compile as C++17 for ${plan.target}.
// ${(schedule_text:gsub(("%S+ "):rep(6), "%0\n// "):gsub(" \n", "\n"))}

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(128) TensorMap { u64 opaque[16]; };
struct StripMaps { TensorMap eight_rows, one_row; };
struct Tensor { u64 address; i64 batch_stride, row_stride, head_stride; };  // strides in bytes
struct Addresses { u64 at[16]; };
struct Table { u64 address; int sizes[4]; };
struct ModValues { Table tables[6]; int integers[24]; float floats[12]; };
struct TableAddresses { u64 at[6]; };
struct Words { u32 at[4]; };
struct Pair { float low, high; };
enum Format { FP16, BF16, E4M3 };
enum Major { K_MAJOR, N_MAJOR };  // which way an MMA's B operand is contiguous
struct MMajor { u64 descriptor; };  // an A operand whose rows are contiguous

struct Params {
@for _, field in ipairs(params.read_by(body)) do
  ${field.type.cuda} ${field.name};${field.comment}
@end
};

// ==== PTX layer ====

${ptx:render(body)}

// ==== End of PTX layer ====

${body}
