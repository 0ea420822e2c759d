//! Launches `attend.cu`. Before it, `survey.cu` may look over the mask. After it, `join.cu` joins the parts of a query
//! whose keys several blocks have shared. The gradients take `of_queries.cu`, and then `of_keys.cu`.

mod variant;

use telegpu_compiler::ir::{Access, AttentionStep, Draws, Place};
use telegpu_graph::DType;
use telegpu_graph::ops::AttentionShape;

use crate::codegen::ELEMENTS;
use crate::launch::{Arguments, Binding, Launch, Launches, Source};
use crate::target::Target;
use variant::{MOST_WIDTH, MOST_WIDTH_OF_GRADIENTS, Variant};

const OLDEST_SM: i32 = 80;
const FEWEST_QUERIES_PER_BLOCK: u64 = 64;
/// A block walks its keys alone, so more would keep it busy for too long.
const MAX_POSITIONS: u64 = 1 << 17;
/// The kernel counts positions in an `int`.
const MAX_PACKED_POSITIONS: u64 = 1 << 30;

/// With fewer keys, splitting them would not pay for the second kernel.
const FEWEST_SPLIT_KEYS: u64 = 1024;
/// A part is a multiple of this, and so of every variant's tile.
const KEYS_IN_A_PART: u64 = 128;
const MOST_PARTS: u64 = 64;
/// With fewer scores, surveying the mask would not pay for its kernel.
const FEWEST_SURVEYED_SCORES: f64 = 8e6;

pub fn supports(shape: &AttentionShape, dtype: DType, sm: i32) -> bool {
    let [_, _, queries, width] = shape.q;
    let value_width = shape.v[3];
    sm >= OLDEST_SM
        && matches!(dtype, DType::F16 | DType::BF16)
        && width == value_width
        && width.is_multiple_of(8)
        && width <= if shape.is_gradient { MOST_WIDTH_OF_GRADIENTS } else { MOST_WIDTH }
        && (1..=MAX_POSITIONS).contains(&shape.keys_per_query())
        && (1..=if shape.packing.is_some() { MAX_PACKED_POSITIONS } else { MAX_POSITIONS }).contains(&queries)
        && i32::try_from(blocks(shape, FEWEST_QUERIES_PER_BLOCK)).is_ok()
        && (!shape.is_gradient || i32::try_from(blocks_of_keys(shape)).is_ok())
}

fn blocks(shape: &AttentionShape, queries_per_block: u64) -> u64 {
    let [batch, heads, queries, _] = shape.q;
    // Each packed sequence starts a block of its own, and so do the positions behind the last one.
    let further_blocks = shape.packing.map_or(0, |packing| packing.sequences + 1);
    (batch * heads).saturating_mul(queries.div_ceil(queries_per_block) + further_blocks)
}

fn blocks_of_keys(shape: &AttentionShape) -> u64 {
    let [batch, key_heads, keys, _] = shape.k;
    (batch * key_heads).saturating_mul(keys.div_ceil(FEWEST_QUERIES_PER_BLOCK))
}

pub fn launches(step: &AttentionStep, target: &Target) -> Launches {
    if step.shape.is_gradient { of_gradients(step, target) } else { of_result(step, target) }
}

fn of_gradients(step: &AttentionStep, target: &Target) -> Launches {
    const SUMMARY_BYTES: u64 = 16;
    let variant = Variant::of_gradients(step, target);
    let covers = covers(step, variant);
    let first_summary = covers.unwrap_or(0).next_multiple_of(SUMMARY_BYTES);
    let mut arguments = arguments(step, 1, step.shape.k[2]);
    step.backward.iter().chain(&step.gradients()).for_each(|operand| push_operand(&mut arguments, operand));
    arguments.push_bound(Binding::Address(Place::Workspace, first_summary as i64));
    let family = Family { constants: constants(step, variant, false, covers.is_some()), arguments };

    let headers = [&variant.headers()[..], &[include_str!("gradients.cuh")]].concat();
    let launch = |kind, text, blocks| Launch {
        shared_bytes: variant.dynamic_shared_bytes(2) as u32,
        ..family.launch(kind, &headers, text, [blocks, 1], variant.threads)
    };
    let blocks = blocks(&step.shape, variant.queries());
    let mut launches = Vec::from_iter(covers.map(|covers| family.survey(covers, variant)));
    launches.push(launch("attention_of_queries", include_str!("of_queries.cu"), blocks));
    launches.push(launch("attention_of_keys", include_str!("of_keys.cu"), blocks_of_keys(&step.shape)));
    Launches { launches, workspace_bytes: first_summary + blocks * variant.queries() * SUMMARY_BYTES }
}

/// What the kernels of one step share.
struct Family {
    constants: String,
    arguments: Arguments,
}

impl Family {
    fn launch(
        &self,
        kind: &'static str,
        headers: &[&'static str],
        text: &str,
        grid: [u64; 2],
        threads: u64,
    ) -> Launch {
        let headers = [&[ELEMENTS, include_str!("arguments.cuh")], headers].concat();
        Launch {
            source: Source::new(kind, self.constants.clone(), headers, text.to_owned()),
            grid: grid.map(|blocks| blocks as u32),
            threads: threads as u32,
            shared_bytes: 0,
            arguments: self.arguments.clone(),
        }
    }

    fn survey(&self, covers: u64, variant: Variant) -> Launch {
        self.launch("attention_survey", &[], include_str!("survey.cu"), [covers, 1], variant.threads)
    }
}

fn of_result(step: &AttentionStep, target: &Target) -> Launches {
    let step = &with_groups_as_queries(step.clone());
    let variant = Variant::choose(step, target);
    let [batch, heads, queries, _] = step.shape.q;
    let blocks = blocks(&step.shape, variant.queries());
    let keys_per_part = keys_per_part(&step.shape, target.multiprocessors * variant.blocks_per_sm / blocks);
    let parts = step.shape.k[2].div_ceil(keys_per_part);
    let covers = covers(step, variant).filter(|_| parts == 1);

    let arguments = arguments(step, parts, keys_per_part);
    let family = Family { constants: constants(step, variant, parts > 1, covers.is_some()), arguments };
    let attend = Launch {
        shared_bytes: variant.dynamic_shared_bytes(1) as u32,
        ..family.launch(
            "attention",
            &variant.headers(),
            include_str!("attend.cu"),
            [blocks, parts],
            variant.threads,
        )
    };
    if let Some(covers) = covers {
        return Launches { launches: vec![family.survey(covers, variant), attend], workspace_bytes: covers };
    }
    if parts == 1 {
        return Launches { launches: vec![attend], workspace_bytes: 0 };
    }
    let rows = batch * heads * queries;
    let join = family.launch("attention_join", &[], include_str!("join.cu"), [rows, 1], variant.width);
    let partial_bytes = (variant.width + 2) * size_of::<f32>() as u64;
    Launches { launches: vec![attend, join], workspace_bytes: rows * parts * partial_bytes }
}

fn arguments(step: &AttentionStep, parts: u64, keys_per_part: u64) -> Arguments {
    let AttentionStep { shape, operands, factor, draws, output, .. } = step;
    let [_, heads, queries, width] = shape.q;
    let [_, key_heads, keys, _] = shape.k;
    let mut arguments = Arguments::default();
    for operand in operands[..3].iter().chain([operands.get(3).unwrap_or(output), output]) {
        push_operand(&mut arguments, operand);
    }
    let has_mask_columns = step.mask().is_some_and(|mask| mask.position.strides[3] != 0);
    let last_mask_column = if has_mask_columns { keys - 1 } else { 0 };
    for number in [heads, heads / key_heads, queries, keys, width, last_mask_column] {
        arguments.push(&(number as i32).to_le_bytes());
    }
    arguments.push(&(shape.scale as f32).to_le_bytes());
    let sequences = shape.packing.map_or(0, |packing| packing.sequences);
    for number in [sequences, shape.window().unwrap_or(0), parts, keys_per_part] {
        arguments.push(&(number as i32).to_le_bytes());
    }
    arguments.push_bound(Binding::Address(Place::Workspace, 0));
    arguments.push_bound(Binding::Address(factor.unwrap_or(output.place), 0));
    arguments.push_bound(Binding::Address(draws.unwrap_or(output.place), 0));
    let Draws { first_key, count, threshold } = Draws::of(shape);
    for number in [first_key as u32, count as u32, threshold] {
        arguments.push(&number.to_le_bytes());
    }
    arguments.push(&((1.0 - shape.dropout).recip() as f32).to_le_bytes());
    arguments
}

fn constants(step: &AttentionStep, variant: Variant, is_split: bool, is_surveyed: bool) -> String {
    let Variant { width, keys, threads, blocks_per_sm, .. } = variant;
    let AttentionShape { has_plain_softmax, is_causal, packing, .. } = step.shape;
    let dtype = step.output.dtype;
    let element = if dtype == DType::BF16 { "BF16" } else { "F16" };
    let mask_type = match step.mask().map(|mask| mask.dtype) {
        Some(DType::Bool) => "Boolean",
        Some(DType::F32) => "float",
        _ => element,
    };
    let has_mask = step.mask().is_some();
    let has_factor = step.factor.is_some();
    let has_dropout = step.draws.is_some();
    let is_packed = packing.is_some();
    let has_window = step.shape.window().is_some();
    format!(
        "#define Element {element}\n#define ELEMENT \"{dtype}\"\n#define Mask {mask_type}\n\
         constexpr int WIDTH = {width}, KEYS = {keys}, THREADS = {threads}, BLOCKS_PER_SM = {blocks_per_sm};\n\
         constexpr bool HAS_MASK = {has_mask}, HAS_FACTOR = {has_factor}, HAS_DROPOUT = {has_dropout}, IS_CAUSAL = {is_causal}, IS_PACKED = {is_packed};\n\
         constexpr bool HAS_PLAIN_SOFTMAX = {has_plain_softmax}, IS_SPLIT = {is_split}, IS_SURVEYED = {is_surveyed}, HAS_WINDOW = {has_window};\n"
    )
}

/// Counts the mask's tiles, if they are worth a survey. Only a mask that all heads share is read often enough for that.
fn covers(step: &AttentionStep, variant: Variant) -> Option<u64> {
    let [batch, _, queries, _] = step.shape.q;
    let &[batch_stride, 0, row_stride, 1] = &step.mask()?.position.strides[..] else { return None };
    let batch = if batch_stride == 0 { 1 } else { batch };
    let rows = if row_stride == 0 { 1 } else { queries.div_ceil(variant.queries()) };
    let covers = (batch * rows).saturating_mul(step.shape.k[2].div_ceil(variant.keys));
    (step.shape.scores() >= FEWEST_SURVEYED_SCORES && i32::try_from(covers).is_ok()).then_some(covers)
}

/// If each head has one query, the heads that share their keys become the queries of one head, which reads those keys once.
fn with_groups_as_queries(mut step: AttentionStep) -> AttentionStep {
    let AttentionStep { shape, operands, output, .. } = &mut step;
    let [batch, heads, queries, width] = shape.q;
    let key_heads = shape.k[1];
    if queries == 1
        && heads > key_heads
        && !shape.is_causal
        && shape.packing.is_none()
        && shape.dropout == 0.0
    {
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
fn keys_per_part(shape: &AttentionShape, parts_to_fill: u64) -> u64 {
    let keys = shape.k[2];
    if shape.is_causal || shape.packing.is_some() || shape.dropout > 0.0 || keys < FEWEST_SPLIT_KEYS {
        return keys;
    }
    let parts = parts_to_fill.clamp(1, MOST_PARTS);
    keys.div_ceil(parts).next_multiple_of(KEYS_IN_A_PART)
}

fn push_operand(arguments: &mut Arguments, Access { place, dtype, position }: &Access) {
    arguments.push_bound(Binding::Address(*place, position.offset * dtype.size() as i64));
    position.strides[..3].iter().for_each(|stride| _ = arguments.push(&stride.to_le_bytes()));
}
