//! Launches `attend.cu`, and after it `join.cu` if several blocks have shared the keys of a query.

use telegpu_compiler::ir::{Access, AttentionStep, Place};
use telegpu_graph::DType;
use telegpu_graph::ops::AttentionShape;

use crate::codegen::ELEMENTS;
use crate::launch::{Arguments, Binding, Launch, Launches, Source};

const OLDEST_SM: i32 = 80;
const THREADS: u32 = 128;
const QUERIES_PER_BLOCK: u64 = 64;
/// A block walks its keys alone, so more would keep it busy for too long.
const MAX_POSITIONS: u64 = 1 << 17;
/// The kernel counts positions in an `int`.
const MAX_PACKED_POSITIONS: u64 = 1 << 30;

/// With fewer keys, splitting them would not pay for the second kernel.
const FEWEST_SPLIT_KEYS: u64 = 1024;
/// A part is a multiple of this, and so of every variant's tile.
const KEYS_IN_A_PART: u64 = 256;
const MOST_PARTS: u64 = 64;

/// The widest heads that a variant takes, the keys in its tile, and how many of its blocks share a multiprocessor.
const VARIANTS: [[u64; 3]; 3] = [[32, 64, 4], [64, 64, 3], [128, 32, 2]];

pub fn supports(shape: &AttentionShape, dtype: DType, sm: i32) -> bool {
    let [_, _, queries, width] = shape.q;
    let value_width = shape.v[3];
    sm >= OLDEST_SM
        && matches!(dtype, DType::F16 | DType::BF16)
        && width == value_width
        && width.is_multiple_of(8)
        && VARIANTS.iter().any(|&[widest, ..]| width <= widest)
        && (1..=MAX_POSITIONS).contains(&shape.keys_per_query())
        && (1..=if shape.packing.is_some() { MAX_PACKED_POSITIONS } else { MAX_POSITIONS }).contains(&queries)
        && i32::try_from(blocks(shape)).is_ok()
}

fn blocks(shape: &AttentionShape) -> u64 {
    let [batch, heads, queries, _] = shape.q;
    // Each packed sequence starts a block of its own, and so do the positions behind the last one.
    let further_blocks = shape.packing.map_or(0, |packing| packing.sequences + 1);
    (batch * heads).saturating_mul(queries.div_ceil(QUERIES_PER_BLOCK) + further_blocks)
}

pub fn launches(step: &AttentionStep, multiprocessors: u64) -> Launches {
    let AttentionStep { shape, operands, output } = &with_groups_as_queries(step.clone());
    let [batch, heads, queries, width] = shape.q;
    let [_, key_heads, keys, _] = shape.k;
    let [widest, tile_keys, blocks_per_sm] =
        VARIANTS[VARIANTS.partition_point(|&[widest, ..]| widest < width)];
    let keys_per_part = keys_per_part(shape, multiprocessors * blocks_per_sm);
    let parts = keys.div_ceil(keys_per_part);
    let is_split = parts > 1;

    let mask = operands.get(3).filter(|_| shape.packing.is_none());
    let mut arguments = Arguments::default();
    for operand in operands[..3].iter().chain([operands.get(3).unwrap_or(output), output]) {
        push_operand(&mut arguments, operand);
    }
    let last_mask_column = if mask.is_some_and(|mask| mask.position.strides[3] != 0) { keys - 1 } else { 0 };
    for number in [heads, heads / key_heads, queries, keys, width, last_mask_column] {
        arguments.push(&(number as i32).to_le_bytes());
    }
    arguments.push(&(shape.scale as f32).to_le_bytes());
    let sequences = shape.packing.map_or(0, |packing| packing.sequences);
    for number in [sequences, parts, keys_per_part] {
        arguments.push(&(number as i32).to_le_bytes());
    }
    arguments.push_bound(Binding::Address(Place::Workspace, 0));

    let element = if output.dtype == DType::BF16 { "BF16" } else { "F16" };
    let mask_type = match mask.map(|mask| mask.dtype) {
        Some(DType::Bool) => "Boolean",
        Some(DType::F32) => "float",
        _ => element,
    };
    let shared_constants = format!(
        "#define Element {element}\nconstexpr int WIDTH = {widest};\nconstexpr bool HAS_PLAIN_SOFTMAX = {};\n",
        shape.has_plain_softmax
    );
    let constants = format!(
        "{shared_constants}#define ELEMENT \"{}\"\n#define Mask {mask_type}\n\
         constexpr int KEYS = {tile_keys}, BLOCKS_PER_SM = {blocks_per_sm};\n\
         constexpr bool HAS_MASK = {}, IS_CAUSAL = {}, IS_PACKED = {}, IS_SPLIT = {is_split};\n",
        output.dtype,
        mask.is_some(),
        shape.is_causal,
        shape.packing.is_some()
    );
    let launch = |kind, constants, text: &str, grid: [u64; 2]| Launch {
        source: Source::new(kind, constants, vec![ELEMENTS, include_str!("arguments.cuh")], text.to_owned()),
        grid: grid.map(|blocks| blocks as u32),
        threads: THREADS,
        arguments: arguments.clone(),
    };
    let attend = launch("attention", constants, include_str!("attend.cu"), [blocks(shape), parts]);
    if !is_split {
        return Launches { launches: vec![attend], workspace_bytes: 0 };
    }
    let rows = batch * heads * queries;
    let join = launch("attention_join", shared_constants, include_str!("join.cu"), [rows, 1]);
    let partial_bytes = (widest + 2) * size_of::<f32>() as u64;
    Launches { launches: vec![attend, join], workspace_bytes: rows * parts * partial_bytes }
}

/// If each head has one query, the heads that share their keys become the queries of one head, which reads those keys once.
fn with_groups_as_queries(mut step: AttentionStep) -> AttentionStep {
    let AttentionStep { shape, operands, output } = &mut step;
    let [batch, heads, queries, width] = shape.q;
    let key_heads = shape.k[1];
    if queries == 1 && heads > key_heads && !shape.is_causal && shape.packing.is_none() {
        let group = heads / key_heads;
        shape.q = [batch, key_heads, group, width];
        let (q, others) = operands.split_at_mut(1);
        for Access { position, .. } in q.iter_mut().chain(others.get_mut(2)).chain([output]) {
            position.strides[2] = position.strides[1];
            position.strides[1] *= group as i64;
        }
    }
    step
}

/// Splits the keys if the queries alone would leave most of the card idle, as one query against a long cache does.
fn keys_per_part(shape: &AttentionShape, resident_blocks: u64) -> u64 {
    let keys = shape.k[2];
    if shape.is_causal || shape.packing.is_some() || keys < FEWEST_SPLIT_KEYS {
        return keys;
    }
    let parts = (resident_blocks / blocks(shape)).clamp(1, MOST_PARTS);
    keys.div_ceil(parts).next_multiple_of(KEYS_IN_A_PART)
}

fn push_operand(arguments: &mut Arguments, Access { place, dtype, position }: &Access) {
    arguments.push_bound(Binding::Address(*place, position.offset * dtype.size() as i64));
    position.strides[..3].iter().for_each(|stride| _ = arguments.push(&stride.to_le_bytes()));
}
