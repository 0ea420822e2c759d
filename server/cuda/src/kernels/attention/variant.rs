//! Chooses how the attention kernel is laid out for a shape and a card.

use telegpu_compiler::ir::AttentionStep;

use crate::target::Target;

/// The widest heads that any variant takes.
pub const MOST_WIDTH: u64 = 256;
/// The gradients of K and V for wider heads would not fit in a thread's registers.
pub const MOST_WIDTH_OF_GRADIENTS: u64 = 128;
/// From this many queries on, blocks that share each tile among more of them are quicker.
const MANY_QUERIES: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Variant {
    /// Whether it uses the products that only sm_90a has. The others run on sm_80 and all later cards.
    pub is_for_hopper: bool,
    /// The widest heads that it takes.
    pub width: u64,
    /// The keys in a tile.
    pub keys: u64,
    pub threads: u64,
    pub blocks_per_sm: u64,
}

impl Variant {
    pub fn choose(step: &AttentionStep, target: &Target) -> Self {
        let [.., queries, width] = step.shape.q;
        let width = width.next_power_of_two().max(32);
        let is_for_hopper = target.has_hopper_products && width >= 64;
        // A mask's numbers take registers, of which a thread in a large block has too few.
        let takes_large_blocks =
            step.mask().is_none() && queries.min(step.shape.keys_per_query()) >= MANY_QUERIES;
        let [keys, threads, blocks_per_sm] = match (is_for_hopper, width) {
            (true, 64) => [64, 128, 4],
            (true, 128) if takes_large_blocks => [64, 256, 2],
            (true, 128) => [64, 128, 2],
            (true, _) => [64, 256, 1],
            (false, 32) => [64, 128, 4],
            (false, 64) => [64, 128, 3],
            (false, 128) => [32, 128, 2],
            (false, _) => [16, 128, 2],
        };
        Self { is_for_hopper, width, keys, threads, blocks_per_sm }
    }

    pub fn of_gradients(step: &AttentionStep, target: &Target) -> Self {
        let Self { is_for_hopper, width, .. } = Self::choose(step, target);
        let [keys, blocks_per_sm] = match (is_for_hopper, width) {
            (true, 64) | (false, 32) => [64, 3],
            (true, _) => [64, 2],
            (false, 64) => [32, 3],
            (false, _) => [16, 2],
        };
        Self { is_for_hopper, width, keys, threads: 128, blocks_per_sm }
    }

    /// A warp takes 16 queries.
    pub fn queries(self) -> u64 {
        self.threads / 2
    }

    /// Returns the size of a block's own rows of so many operands, and of two tiles each of the two operands that it walks,
    /// if the kernel does not declare that itself.
    pub fn dynamic_shared_bytes(self, own_operands: u64) -> u64 {
        let rows = if self.is_for_hopper { own_operands * self.queries() + 4 * self.keys } else { 0 };
        rows * self.width * size_of::<u16>() as u64
    }

    pub fn headers(self) -> [&'static str; 3] {
        let products =
            if self.is_for_hopper { include_str!("hopper.cuh") } else { include_str!("ampere.cuh") };
        [include_str!("tiles.cuh"), products, include_str!("softmax.cuh")]
    }
}
