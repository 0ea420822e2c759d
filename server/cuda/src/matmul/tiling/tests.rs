use telegpu_compiler::ir::{GemmStep, Matrices};
use telegpu_graph::DType::{self, *};
use telegpu_graph::Reason;

use super::{Api, Tile, Tiling};
use crate::libraries::Version;
use crate::matmul::{Epilogue, Faults, Matmul, dense_step};
use crate::target::Target;

const BOUNDARY: u64 = 1 << 31;

fn faults(version: &str, sm: i32) -> Faults {
    Faults::of(&Version::parse(version).unwrap(), sm)
}

fn tiles(step: &GemmStep, api: Api, faults: &Faults) -> Vec<Tile> {
    Tiling::new(step, api, faults).unwrap().tiles().collect()
}

fn in_every_layout(dtype: DType, extents: [u64; 4]) -> [GemmStep; 4] {
    let [_, m, n, k] = extents;
    let plain = dense_step(dtype, extents);
    [(false, false), (false, true), (true, false), (true, true)].map(|(trans_a, trans_b)| GemmStep {
        a: Matrices::dense(plain.a.place, dtype, [m, k], trans_a),
        b: Matrices::dense(plain.b.place, dtype, [k, n], trans_b),
        ..plain
    })
}

fn outline(step: &GemmStep, version: &str, sm: i32) -> Matmul {
    Matmul::outline(
        step,
        &Target {
            sm,
            multiprocessors: 1,
            has_hopper_products: false,
            api: Api::Lt,
            faults: faults(version, sm),
        },
    )
    .unwrap()
}

#[test]
fn an_ordinary_product_is_one_call_on_its_own_tensors() {
    for extents in
        [[1, 4097, 4095, 4093], [96, 512, 512, 64], [1, 1, 4096, 4096], [1, 65_536, 65_536, 65_536]]
    {
        for step in in_every_layout(F16, extents) {
            let [tile] = tiles(&step, Api::Lt, &faults("13.1.0", 90))[..] else { panic!("{step:?} is cut") };
            assert!([tile.a, tile.b, tile.output].iter().all(|window| window.staged.is_none()));
        }
    }
}

#[test]
fn the_calls_do_all_the_work_and_none_comes_near_32_bits() {
    let mut shapes = vec![[3, 40_000, 40_000, 8], [BOUNDARY + 1, 1, 1, 1], [1, 1, 46_341, 46_341]];
    for long in [BOUNDARY / 8, BOUNDARY / 2 - 1, BOUNDARY / 2, BOUNDARY - 1, (1 << 21) + 1] {
        shapes.extend([[1, 8, 8, long], [2, long, 3, 2], [1, 2, long, 3], [1, 1, 5, long], [1, long, 1, 5]]);
    }
    let steps = shapes.iter().flat_map(|&extents| [F16, F64].map(|dtype| in_every_layout(dtype, extents)));
    for step in steps.flatten() {
        let mut multiplications = 0;
        for tile in tiles(&step, Api::Lt, &Faults::default()) {
            let problem = tile.problem();
            let has_vector = problem.output.rows == 1 || problem.output.columns == 1;
            multiplications += problem.output.elements(problem.batch) * problem.k();
            for matrix in [problem.a, problem.b, problem.output] {
                assert!(matrix.pitch * (matrix.dtype.size() as u64) < BOUNDARY, "{problem:?}");
                assert!(matrix.stride * problem.batch < BOUNDARY, "{problem:?}");
                assert!(!has_vector || matrix.rows * matrix.pitch < BOUNDARY, "{problem:?}");
            }
            for (window, elements) in [(tile.a, step.m * step.k), (tile.b, step.k * step.n)] {
                let matrix = window.matrix;
                let last_row = (tile.batch - 1) * matrix.stride + (matrix.rows - 1) * matrix.pitch;
                assert!(window.offset + last_row + matrix.columns <= step.batch * elements, "{tile:?}");
            }
        }
        assert_eq!(multiplications, step.batch * step.m * step.n * step.k, "{step:?}");
    }
}

#[test]
fn a_long_sum_of_halves_is_kept_in_f32_and_takes_little_workspace() {
    let [_, step, ..] = in_every_layout(F16, [1, 8, 8, 1 << 30]);
    let tiles = tiles(&step, Api::Lt, &Faults::default());
    assert!(tiles.iter().all(|tile| tile.problem().output.dtype == F32));
    assert_eq!(tiles.iter().position(|tile| tile.ends_sum), Some(tiles.len() - 1));
    assert_eq!(tiles.iter().rposition(|tile| tile.starts_sum), Some(0));
    assert_eq!(tiles[0].a.staged_bytes(1), 32 << 20);
}

#[test]
fn large_or_batched_int8_is_cut_only_for_cublas_13_0() {
    let largest_call = |version, extents| {
        let tiles = tiles(&dense_step(I8, extents), Api::Lt, &faults(version, 89));
        (tiles[0].batch, tiles[0].output.matrix.rows)
    };
    for version in ["13.0.0", "13.0.2", "13.1.0"] {
        assert_eq!(largest_call(version, [3, 131_072, 16, 16]), (1, 65_536));
    }
    for version in ["12.9.1", "13.2.0"] {
        assert_eq!(largest_call(version, [3, 131_072, 16, 16]), (3, 131_072));
    }
    let endless = Tiling::new(&dense_step(I8, [1 << 20, 1, 16, 16]), Api::Lt, &faults("13.0.0", 89));
    assert_eq!(endless.unwrap_err().reason(), Reason::LimitExceeded);
}

#[test]
fn each_product_gets_a_copy_of_a_small_shared_operand_on_sm_120() {
    let mut step = dense_step(F16, [10, 8, 8, 8]);
    step.a.stride = 0;
    let stride = |sm| tiles(&step, Api::Lt, &faults("13.1.0", sm))[0].problem().a.stride;
    assert_eq!([stride(90), stride(120)], [0, 64]);
}

#[test]
fn cublas_is_given_no_k_that_it_could_split_wrongly() {
    let lengths = |api, version| {
        let tiles = tiles(&dense_step(F16, [1, 64, 64, 1160]), api, &faults(version, 90));
        Vec::from_iter(tiles.iter().map(|tile| tile.problem().k()))
    };
    assert_eq!(lengths(Api::Cublas, "13.1.0"), [1152, 8]);
    assert_eq!(lengths(Api::Cublas, "12.4.5"), [1160]);
    assert_eq!(lengths(Api::Lt, "13.1.0"), [1160]);
}

#[test]
fn an_old_library_does_not_add_the_bias_of_a_vector() {
    let epilogue = |version, [m, n]: [u64; 2]| {
        let plain = dense_step(F32, [1, m, n, 8]);
        let step = GemmStep { bias: Some(plain.a.place), ..plain };
        outline(&step, version, 80).epilogue
    };
    assert!(matches!(epilogue("12.8.3", [1, 8]), Epilogue::InPlace(_)));
    assert!(matches!(epilogue("12.8.3", [8, 1]), Epilogue::InPlace(_)));
    assert!(matches!(epilogue("12.8.3", [8, 8]), Epilogue::Library(_)));
    assert!(matches!(epilogue("12.8.4", [1, 8]), Epilogue::Library(_)));
}

#[test]
fn a_batch_on_pascal_finds_c_in_its_output() {
    let copies_c = |version, sm, batch| {
        let plain = dense_step(F32, [batch, 8, 8, 8]);
        let step = GemmStep { c: Some(plain.a.place), ..plain };
        !outline(&step, version, sm).copy_of_c.is_empty()
    };
    assert!(copies_c("12.4.5", 61, 2));
    assert!(!copies_c("12.4.5", 61, 1));
    assert!(!copies_c("12.4.5", 70, 2));
    assert!(!copies_c("12.5.3", 61, 2));
}

#[test]
fn a_long_thin_sum_of_an_odd_length_has_aligned_operands() {
    let [_, step, ..] = in_every_layout(F16, [2, 2, 1, (1 << 23) + 1]);
    for problem in tiles(&step, Api::Lt, &Faults::default()).iter().map(Tile::problem) {
        let is_aligned = problem.alignment >= 16 && problem.a.pitch % 8 == 0 && problem.b.pitch % 8 == 0;
        assert!(is_aligned || problem.k() < 32, "{problem:?}");
    }
}
