//! The faults that cuBLAS's release notes list for calls like ours, by version and by card.
//!
//! The versions are cuBLAS's own, which differ from CUDA's: CUDA 13.0 Update 2 has cuBLAS 13.1.0, and CUDA 13.2 has
//! 13.3.0. Overflows of 32-bit offsets have come back in release after release, so `tiling` avoids those in every version.

use std::ops::Range;

use telegpu_graph::DType;

use crate::libraries::Version;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A GEMM can be wrong while another kernel uses tensor memory, so such work never overlaps.
    Overlap,
    /// Algorithm 66 is wrong for some splits of k that leave a remainder, so those splits are not used.
    UnevenSplitK,
    /// The bias epilogue can be wrong where m or n is 1, so a kernel of ours adds the bias.
    VectorBias,
    /// A batch whose C is not its output ends in an illegal instruction, so C is copied to the output first.
    BatchWithSeparateC,
    /// An int8 batch, or a product with more than 65,536 rows, can be wrong, so it is cut into smaller calls.
    LargeInt8IsWrong,
    /// The same calls can be refused, so they are cut too, unless that takes thousands of calls.
    LargeInt8IsRefused,
    /// A batch can read past a small matrix that all its products share, so each product gets a copy.
    SharedOperandOverread,
}

struct Row {
    fault: Fault,
    versions: Range<[u32; 3]>,
    /// The compute capabilities of the affected cards, such as 90.
    cards: Range<i32>,
}

const EVERY_CARD: Range<i32> = 0..i32::MAX;

/// Each comment gives the number under which NVIDIA's notes list the fault.
const TABLE: &[Row] = &[
    // 5807900. The patch releases 12.8.5, 12.9.2, 13.1.1 and 13.2.2 mend it.
    Row { fault: Fault::Overlap, versions: [12, 8, 0]..[12, 8, 5], cards: 100..120 },
    Row { fault: Fault::Overlap, versions: [12, 9, 0]..[12, 9, 2], cards: 100..120 },
    Row { fault: Fault::Overlap, versions: [13, 0, 0]..[13, 1, 1], cards: 100..120 },
    Row { fault: Fault::Overlap, versions: [13, 2, 0]..[13, 2, 2], cards: 100..120 },
    // 6580689.
    Row { fault: Fault::UnevenSplitK, versions: [12, 6, 3]..[13, 8, 0], cards: 90..120 },
    // 5104822.
    Row { fault: Fault::VectorBias, versions: [12, 0, 0]..[12, 8, 4], cards: EVERY_CARD },
    // 4566993.
    Row { fault: Fault::BatchWithSeparateC, versions: [12, 0, 0]..[12, 5, 3], cards: 60..70 },
    // CUB-8874, and 5541380, which came with its fix.
    Row { fault: Fault::LargeInt8IsWrong, versions: [13, 0, 0]..[13, 0, 2], cards: EVERY_CARD },
    Row { fault: Fault::LargeInt8IsRefused, versions: [13, 0, 2]..[13, 2, 0], cards: EVERY_CARD },
    // 6040940.
    Row { fault: Fault::SharedOperandOverread, versions: [13, 1, 0]..[13, 7, 0], cards: 120..122 },
];

/// The faults that one version of cuBLAS has on one card.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults(Vec<Fault>);

impl Faults {
    /// A library that does not tell its version is taken to have every fault of that card.
    pub fn of(version: &Version, sm: i32) -> Self {
        let is_affected =
            |row: &Row| version.0.first_chunk().is_none_or(|numbers| row.versions.contains(numbers));
        let rows = TABLE.iter().filter(|row| row.cards.contains(&sm) && is_affected(row));
        Self(rows.map(|row| row.fault).collect())
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.0.contains(&fault)
    }
}

/// Every stage of algorithm 66 takes a multiple of this many terms.
pub(super) const SMALLEST_STAGE: u64 = 32;

/// Whether the library may choose algorithm 66, which runs on tensor cores, for such operands.
pub(super) fn takes_algorithm_66(operands: DType, tf32: bool) -> bool {
    tf32 || operands.size() < 4
}

/// Whether [`Fault::UnevenSplitK`] strikes a sum of `k` terms in that many splits.
pub(super) fn is_faulty_split(k: u64, splits: u64) -> bool {
    splits > 1 && !k.is_multiple_of(splits) && (k / splits).is_multiple_of(SMALLEST_STAGE)
}

#[cfg(test)]
mod tests {
    use super::Fault::*;
    use super::*;

    fn faults(version: &str, sm: i32) -> Faults {
        Faults::of(&Version::parse(version).unwrap_or_default(), sm)
    }

    #[test]
    fn only_unpatched_versions_on_cards_with_tensor_memory_must_not_overlap() {
        for version in ["12.8.3", "12.8.4", "12.9.0", "12.9.1.4", "13.0.0", "13.0.2", "13.1.0", "13.2.1", "?"]
        {
            let affected = [90, 100, 103, 110, 120].map(|sm| faults(version, sm).has(Overlap));
            assert_eq!(affected, [false, true, true, true, false], "{version}");
        }
        for version in ["12.6.4", "12.8.5", "12.9.2", "12.9.3", "13.1.1", "13.2.2", "13.3.0", "13.10.0"] {
            assert!(!faults(version, 100).has(Overlap), "{version}");
        }
    }

    #[test]
    fn each_fault_ends_with_the_release_that_mends_it() {
        for (fault, sm, last_faulty, first_mended) in [
            (UnevenSplitK, 90, "13.7.0", "13.8.0"),
            (VectorBias, 80, "12.8.3", "12.8.4"),
            (BatchWithSeparateC, 61, "12.5.2", "12.5.3"),
            (LargeInt8IsWrong, 89, "13.0.0", "13.0.2"),
            (LargeInt8IsRefused, 89, "13.1.1", "13.2.0"),
            (SharedOperandOverread, 121, "13.6.0", "13.7.0"),
        ] {
            assert!(faults(last_faulty, sm).has(fault), "{fault:?}");
            assert!(!faults(first_mended, sm).has(fault), "{fault:?}");
        }
    }

    #[test]
    fn a_split_is_faulty_only_if_whole_stages_leave_a_remainder() {
        assert!(is_faulty_split(9 * 128 + 8, 9));
        assert!(!is_faulty_split(9 * 128, 9));
        assert!(!is_faulty_split(9 * 128 + 8, 7));
        assert!(!is_faulty_split(9 * 128 + 8, 1));
    }
}
