//! Launches `attention.cu`.

use telegpu_compiler::ir::{Access, AttentionStep};
use telegpu_graph::DType;
use telegpu_graph::ops::AttentionShape;

use crate::codegen::ELEMENTS;
use crate::launch::{Arguments, Binding, Launch, Launches, Source};

const OLDEST_SM: i32 = 80;
const THREADS: u32 = 128;
const QUERIES_PER_BLOCK: u64 = 64;
/// A block walks all keys alone, so few queries on very many keys would leave the device idle.
const MAX_POSITIONS: u64 = 1 << 17;

/// The widest heads that a variant takes, the keys in its tile, and how many of its blocks share a multiprocessor.
const VARIANTS: [[u64; 3]; 3] = [[32, 64, 4], [64, 64, 3], [128, 32, 2]];

pub fn supports(shape: &AttentionShape, dtype: DType, sm: i32) -> bool {
    let [_, _, queries, width] = shape.q;
    let [_, _, keys, value_width] = shape.v;
    sm >= OLDEST_SM
        && matches!(dtype, DType::F16 | DType::BF16)
        && width == value_width
        && width.is_multiple_of(8)
        && VARIANTS.iter().any(|&[widest, ..]| width <= widest)
        && [queries, keys].iter().all(|count| (1..=MAX_POSITIONS).contains(count))
        && i32::try_from(blocks(shape)).is_ok()
}

fn blocks(shape: &AttentionShape) -> u64 {
    let [batch, heads, queries, _] = shape.q;
    batch * heads * queries.div_ceil(QUERIES_PER_BLOCK)
}

pub fn launches(AttentionStep { shape, operands, output }: &AttentionStep) -> Launches {
    let [_, heads, queries, width] = shape.q;
    let [_, key_heads, keys, _] = shape.k;
    let mask = operands.get(3);
    let mut arguments = Arguments::default();
    for operand in operands[..3].iter().chain([mask.unwrap_or(output), output]) {
        push_operand(&mut arguments, operand);
    }
    let last_mask_column = if mask.is_some_and(|mask| mask.position.strides[3] != 0) { keys - 1 } else { 0 };
    for number in [heads, heads / key_heads, queries, keys, width, last_mask_column] {
        arguments.push(&(number as i32).to_le_bytes());
    }
    arguments.push(&(shape.scale as f32).to_le_bytes());

    let [widest, tile_keys, blocks_per_sm] =
        VARIANTS[VARIANTS.partition_point(|&[widest, ..]| widest < width)];
    let element = if output.dtype == DType::BF16 { "BF16" } else { "F16" };
    let mask_type = match mask.map(|mask| mask.dtype) {
        Some(DType::Bool) => "Boolean",
        Some(DType::F32) => "float",
        _ => element,
    };
    let constants = format!(
        "#define Element {element}\n#define ELEMENT \"{}\"\n#define Mask {mask_type}\n\
         constexpr int WIDTH = {widest}, KEYS = {tile_keys}, BLOCKS_PER_SM = {blocks_per_sm};\n\
         constexpr bool HAS_MASK = {}, IS_CAUSAL = {};\n",
        output.dtype,
        mask.is_some(),
        shape.is_causal
    );
    let source = Source::new("attention", constants, vec![ELEMENTS], include_str!("attention.cu").to_owned());
    let launch = Launch { source, grid: [blocks(shape) as u32, 1], threads: THREADS, arguments };
    Launches { launches: vec![launch], workspace_bytes: 0 }
}

fn push_operand(arguments: &mut Arguments, Access { place, dtype, position }: &Access) {
    arguments.push_bound(Binding::Address(*place, position.offset * dtype.size() as i64));
    position.strides[..3].iter().for_each(|stride| _ = arguments.push(&stride.to_le_bytes()));
}
