//! What each pass makes of a small graph. After a deliberate change, `UPDATE_EXPECT=1` rewrites the expected plans.

use std::collections::HashMap;

use expect_test::{Expect, expect};
use telegpu_compiler::Library;
use telegpu_compiler::ir::Plan;
use telegpu_graph::DType::{Bool, F16, F32, I64};
use telegpu_graph::{Graph, GraphBuilder, Known};

fn check(build: impl FnOnce(&GraphBuilder<()>), expected: Expect) {
    let builder = GraphBuilder::default();
    build(&builder);
    let graph = Graph::check(&builder.definition()).unwrap();
    let specs = graph.complete_specs(&vec![None; graph.inputs().len()], &HashMap::new()).unwrap();
    let inputs = Vec::from_iter(specs.into_iter().map(Known::from));
    let plan = Plan::new(&graph, &inputs, &vec![false; graph.outputs().len()], Library::COMPLETE).unwrap();
    expected.assert_eq(&plan.to_string());
}

#[test]
fn a_gemm_takes_in_its_bias_and_its_activation() {
    let build = |graph: &GraphBuilder<()>| {
        let product = graph.op("MatMul", [graph.input("x", F32, [8, 16]), graph.input("w", F32, [16, 32])]);
        (product + graph.input("bias", F32, [32])).relu().output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: gemm 1×8×32×16 of in0[0, 16, 1] and in1[0, 32, 1], bias in2, Relu -> out0
        scratch []
    "#]],
    );
}

#[test]
fn a_gemm_reads_a_slice_and_a_transpose_in_place() {
    let build = |graph: &GraphBuilder<()>| {
        let x = graph.input("x", F32, [64, 32]);
        graph.op("MatMul", [x.slice(1, 8, 24).transpose(&[1, 0]), x]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: gemm 1×16×32×64 of in0[0, 32, 1]+8ᵀ and in0[0, 32, 1] -> out0
        scratch []
    "#]],
    );
}

#[test]
fn views_of_one_tensor_are_loads_of_one_loop() {
    let build = |graph: &GraphBuilder<()>| {
        let x = graph.input("x", F32, [4, 10]);
        (x.slice(1, 2, 10) - x.slice(1, 0, 8)).transpose(&[1, 0]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 8 4
          r0: f32 = in0[1, 10]+2
          r1: f32 = in0[1, 10]
          r2: f32 = Sub r0 r1
          out0[4, 1] = r2
        scratch []
    "#]],
    );
}

#[test]
fn a_softmax_is_one_loop_with_the_work_before_it() {
    let build = |graph: &GraphBuilder<()>| {
        let scores = graph.input("x", F32, [4, 10]) + graph.input("mask", F32, [10]);
        graph.op("Softmax", [scores]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 4 reduce 10
          r0: f32 = in0[10, 1]
          r1: f32 = in1[0, 1]
          r2: f32 = Add r0 r1
          r3: f32 = reduce Max r2
          r4: f32 = Sub r2 r3
          r5: f32 = Exp r4
          r6: f32 = reduce Sum r5
          r7: f32 = Div r5 r6
          out0[10, 1] = r7
        scratch []
    "#]],
    );
}

#[test]
fn a_fused_value_of_16_bits_is_rounded_only_for_a_cast() {
    let build = |graph: &GraphBuilder<()>| {
        let x = graph.input("x", F16, [8]);
        (x.exp() + x).cast(F32).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 8
          r0: f16 = in0[1]
          r1: f16 = Exp r0
          r2: f16 = Add r1 r0
          r3: f16 = r2
          r4: f32 = r3
          out0[1] = r4
        scratch []
    "#]],
    );
}

#[test]
fn a_lookup_fuses_into_a_sum_and_is_checked_apart() {
    let build = |graph: &GraphBuilder<()>| {
        let rows = graph.op("Gather", [graph.input("table", F32, [100, 8]), graph.input("ids", I64, [5])]);
        rows.reduce_sum(&[1]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 5
          r0: i64 = in1[1]
          r1: i64 = -100
          r2: bool = Less r0 r1
          r3: i64 = 100
          r4: bool = GreaterOrEqual r0 r3
          r5: bool = Or r2 r4
          fail 0 with r0 if r5
        task 1: loop 5 reduce 8
          r0: i64 = in1[1, 0]
          r1: i64 = 0
          r2: i64 = 99
          r3: i64 = 100
          r4: bool = Less r0 r1
          r5: i64 = Add r0 r3
          r6: i64 = Where r4 r5 r0
          r7: i64 = Clip r6 r1 r2
          r8: f32 = in0[0, 1] + r7 × 8
          r9: f32 = reduce Sum r8
          out0[1, 0] = r9
        scratch [16]
    "#]],
    );
}

#[test]
fn small_updates_of_state_share_a_task() {
    let build = |graph: &GraphBuilder<()>| {
        for (name, length) in [("a", 3), ("b", 50)] {
            let state = graph.input(name, F32, [length]);
            state.assign(state.abs());
        }
    };
    check(
        build,
        expect![[r#"
        task 0: loop 3
          r0: f32 = in0[1]
          r1: f32 = Abs r0
          in0[1] = r1
        loop 50
          r0: f32 = in1[1]
          r1: f32 = Abs r0
          in1[1] = r1
        scratch []
    "#]],
    );
}

#[test]
fn state_that_is_read_at_other_positions_is_written_in_a_later_task() {
    let build = |graph: &GraphBuilder<()>| {
        let state = graph.input("state", F32, [4, 4]);
        state.assign(state.transpose(&[1, 0]));
    };
    check(
        build,
        expect![[r#"
        task 0: loop 4 4
          r0: f32 = in0[1, 4]
          tmp0[4, 1] = r0
        task 1 after [0]: loop 16
          r0: f32 = tmp0[1]
          in0[1] = r0
        scratch [64]
    "#]],
    );
}

#[test]
fn branches_run_side_by_side_and_a_chain_reuses_its_scratch() {
    let build = |graph: &GraphBuilder<()>| {
        let x = graph.input("x", F32, [8, 8]);
        (0..4).fold(x, |product, _| graph.op("MatMul", [product, x])).output("y");
        graph.op("MatMul", [x, x.transpose(&[1, 0])]).output("z");
    };
    check(
        build,
        expect![[r#"
        task 0: gemm 1×8×8×8 of in0[0, 8, 1] and in0[0, 8, 1] -> tmp0
        task 1 after [0]: gemm 1×8×8×8 of tmp0[0, 8, 1] and in0[0, 8, 1] -> tmp1
        task 2 after [1]: gemm 1×8×8×8 of tmp1[0, 8, 1] and in0[0, 8, 1] -> tmp0
        task 3 after [2]: gemm 1×8×8×8 of tmp0[0, 8, 1] and in0[0, 8, 1] -> out0
        task 4: gemm 1×8×8×8 of in0[0, 8, 1] and in0[0, 8, 1]ᵀ -> out1
        scratch [256, 256]
    "#]],
    );
}

#[test]
fn small_results_do_not_keep_the_buffer_of_large_ones() {
    let build = |graph: &GraphBuilder<()>| {
        let w = graph.input("w", F32, [2, 4096]);
        let round_trip = |name| graph.input(name, F32, [4096, 2]).matmul(w).matmul(w.transpose(&[1, 0]));
        (round_trip("a") * round_trip("b") * round_trip("c")).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: gemm 1×4096×4096×2 of in1[0, 2, 1] and in0[0, 4096, 1] -> tmp0
        task 1 after [0]: gemm 1×4096×2×4096 of tmp0[0, 4096, 1] and in0[0, 4096, 1]ᵀ -> tmp1
        task 2 after [1]: gemm 1×4096×4096×2 of in2[0, 2, 1] and in0[0, 4096, 1] -> tmp0
        task 3 after [2]: gemm 1×4096×2×4096 of tmp0[0, 4096, 1] and in0[0, 4096, 1]ᵀ -> tmp2
        task 4 after [3]: gemm 1×4096×4096×2 of in3[0, 2, 1] and in0[0, 4096, 1] -> tmp0
        task 5 after [4]: gemm 1×4096×2×4096 of tmp0[0, 4096, 1] and in0[0, 4096, 1]ᵀ -> tmp3
        task 6 after [5]: loop 8192
          r0: f32 = tmp1[1]
          r1: f32 = tmp2[1]
          r2: f32 = Mul r0 r1
          r3: f32 = tmp3[1]
          r4: f32 = Mul r2 r3
          out0[1] = r4
        scratch [67108864, 32768, 32768, 32768]
    "#]],
    );
}

#[test]
fn attention_copies_neither_repeated_heads_nor_its_transposed_result() {
    let build = |graph: &GraphBuilder<()>| {
        let q = graph.input("q", F16, [2, 6, 10, 8]);
        let [k, v] = ["k", "v"].map(|name| {
            let shared = graph.input(name, F16, [2, 2, 1, 10, 8]);
            graph.op("Expand", [shared, graph.ints(&[3, 1, 1])]).reshape(&[2, 6, 10, 8])
        });
        graph.op("Attention", [q, k, v]).transpose(&[0, 2, 1, 3]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: attention in0 in1 in2 -> out0
        scratch []
    "#]],
    );
}

#[test]
fn attention_that_is_spelled_out_is_one_step() {
    let build = |graph: &GraphBuilder<()>| {
        let [q, k, v] = ["q", "k", "v"].map(|name| graph.input(name, F16, [2, 6, 10, 8]));
        let scores = q.matmul(k.transpose(&[0, 1, 3, 2])) / graph.scalar(F16, 4.0);
        (scores + graph.input("mask", F16, [10])).softmax(-1).matmul(v).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: attention in0 in1 in2 in3 -> out0
        scratch []
    "#]],
    );
}

#[test]
fn an_update_of_a_part_writes_only_that_part() {
    let build = |graph: &GraphBuilder<()>| {
        let cache = graph.input("cache", F16, [64, 32]).assign_slice(0, 5, 6, graph.input("row", F16, [32]));
        graph.input("query", F16, [1, 64]).matmul(cache).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 32
          r0: f16 = in1[1]
          in0[1]+160 = r0
        task 1 after [0]: gemm 1×1×32×64 of in2[0, 64, 1] and in0[0, 32, 1] -> out0
        scratch []
    "#]],
    );
}

#[test]
fn a_donated_input_holds_later_values_and_then_the_output() {
    let build = |graph: &GraphBuilder<()>| {
        let w = graph.input("w", F32, [16, 16]);
        graph.input("x", F32, [8, 16]).donate().exp().matmul(w).matmul(w).sin().output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 128
          r0: f32 = in1[1]
          r1: f32 = Exp r0
          in1[1] = r1
        task 1 after [0]: gemm 1×8×16×16 of in1[0, 16, 1] and in0[0, 16, 1] -> tmp0
        task 2 after [1]: gemm 1×8×16×16 of tmp0[0, 16, 1] and in0[0, 16, 1] -> in1
        task 3 after [2]: loop 128
          r0: f32 = in1[1]
          r1: f32 = Sin r0
          in1[1] = r1
        scratch [512]
    "#]],
    );
}

#[test]
fn spared_state_is_written_back_unchanged_after_a_failed_check() {
    let build = |graph: &GraphBuilder<()>| {
        let total = graph.input("total", F32, [8]);
        total.assign(total + total.gather(graph.input("index", I64, [1]), 0));
        graph.spare_state(graph.input("flag", Bool, [1]));
    };
    check(
        build,
        expect![[r#"
        task 0: loop 1
          r0: bool = in2[0]
          r1: i64 = 0
          r2: i64 = in1[0]
          r3: i64 = -8
          r4: bool = Less r2 r3
          r5: i64 = 8
          r6: bool = GreaterOrEqual r2 r5
          r7: bool = Or r4 r6
          r8: i8 = r7
          r9: i8 = r0
          r10: i8 = Max r9 r8
          r11: bool = r10
          tmp0[0] = r11
          in2[0] = r11
          fail 1 with r1 if r0
          fail 0 with r2 if r7
        task 1 after [0]: loop 8
          r0: bool = tmp0[0]
          r1: f32 = in0[1]
          r2: i64 = in1[0]
          r3: i64 = 0
          r4: i64 = 7
          r5: i64 = 8
          r6: bool = Less r2 r3
          r7: i64 = Add r2 r5
          r8: i64 = Where r6 r7 r2
          r9: i64 = Clip r8 r3 r4
          r10: f32 = in0[0] + r9 × 1
          r11: f32 = Add r1 r10
          r12: f32 = Where r0 r1 r11
          tmp1[1] = r12
        task 2 after [1]: loop 8
          r0: f32 = tmp1[1]
          in0[1] = r0
        scratch [1, 32, 16]
    "#]],
    );
}

#[test]
fn small_products_of_one_input_are_merged_unless_one_is_an_output() {
    let build = |graph: &GraphBuilder<()>| {
        let x = graph.input("x", F16, [1, 10, 64]);
        let [q, k, v, other] =
            ["q", "k", "v", "other"].map(|name| x.matmul(graph.input(name, F16, [64, 32])));
        q.attention(k, v).with("q_num_heads", 2).output("y");
        other.output("z");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 64 96
          r0: bool = [0, 1] in 0..32
          r1: f16 = in1[32, 1] if r0
          r2: bool = [0, 1]-32 in 0..32
          r3: f16 = in2[32, 1]-32 if r2
          r4: f16 = Where r2 r3 r1
          r5: bool = [0, 1]-64 in 0..32
          r6: f16 = in3[32, 1]-64 if r5
          r7: f16 = Where r5 r6 r4
          tmp0[96, 1] = r7
        task 1 after [0]: gemm 1×10×96×64 of in0[0, 64, 1] and tmp0[0, 96, 1] -> tmp1
        task 2: gemm 1×10×32×64 of in0[0, 64, 1] and in4[0, 32, 1] -> out1
        task 3 after [1]: attention tmp1 tmp1 tmp1 -> out0
        scratch [12288, 1920]
    "#]],
    );
}

#[test]
fn long_odd_rows_are_concatenated_part_by_part() {
    let build = |graph: &GraphBuilder<()>| {
        graph.input("a", F16, [8192, 300]).concat(graph.input("b", F16, [8192, 701]), 1).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 8192 300
          r0: f16 = in0[300, 1]
          out0[1001, 1] = r0
        loop 8192 701
          r0: f16 = in1[701, 1]
          out0[1001, 1]+300 = r0
        scratch []
    "#]],
    );
}

#[test]
fn two_reductions_in_a_row_are_one() {
    let build = |graph: &GraphBuilder<()>| {
        graph.input("x", F32, [5, 2, 7, 2]).reduce_max(&[3]).reduce_max(&[1]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 5 reduce 2 7 reduce 2
          r0: f32 = in0[28, 14, 2, 1]
          r1: f32 = reduce Max r0
          out0[7, 0, 1, 0] = r1
        scratch []
    "#]],
    );
}

#[test]
fn a_loop_scatters_its_result_for_a_reader_that_permutes_it() {
    let build = |graph: &GraphBuilder<()>| {
        graph.input("x", F32, [4, 6, 16]).softmax(-1).transpose(&[1, 0, 2]).output("y");
    };
    check(
        build,
        expect![[r#"
        task 0: loop 4 6 reduce 16
          r0: f32 = in0[96, 16, 1]
          r1: f32 = reduce Max r0
          r2: f32 = Sub r0 r1
          r3: f32 = Exp r2
          r4: f32 = reduce Sum r3
          r5: f32 = Div r3 r4
          out0[16, 64, 1] = r5
        scratch []
    "#]],
    );
}

#[test]
fn layers_of_packed_attention_check_their_lengths_once() {
    let builder = GraphBuilder::<()>::default();
    let lengths = builder.input("lengths", I64, [4]);
    let x = builder.input("x", F16, [1, 2, 64, 8]);
    (0..3).fold(x, |x, _| x.packed_attention(x, x, lengths, 32)).output("y");
    let graph = Graph::check(&builder.definition()).unwrap();
    let specs = graph.complete_specs(&[None, None], &HashMap::new()).unwrap();
    let inputs = Vec::from_iter(specs.into_iter().map(Known::from));
    let plan = Plan::new(&graph, &inputs, &[false], Library::COMPLETE).unwrap().to_string();
    // One step sums the lengths, one checks the total, and one writes the bounds.
    assert_eq!([": loop", ": attention"].map(|step| plan.matches(step).count()), [3, 3], "{plan}");
}

#[test]
fn channels_stay_last_and_convolutions_take_in_what_follows_them() {
    let build = |graph: &GraphBuilder<()>| {
        let convolve = |x, name: &str, taps: u64| {
            let weights = graph.input(name, F16, [8, taps, taps, 8]).transpose(&[0, 3, 1, 2]);
            let bias = graph.input(&format!("{name}_bias"), F16, [8]);
            graph.op("Conv", [x, weights, bias]).with("pads", [taps as i64 / 2; 4])
        };
        let stem = convolve(graph.input("x", F16, [1, 8, 8, 8]), "stem", 3).relu();
        let pooled = graph
            .op("MaxPool", [stem])
            .with("kernel_shape", [3, 3])
            .with("strides", [2, 2])
            .with("pads", [1; 4]);
        let block = (convolve(convolve(pooled, "narrow", 1).relu(), "wide", 3) + pooled).relu();
        graph.op("GlobalAveragePool", [block]).output("y");
    };
    check(
        build,
        expect![[r#"
            task 0: loop 64 8
              r0: f16 = in0[1, 64]
              tmp0[8, 1] = r0
            task 1 after [0]: convolution of tmp0 and in1, bias in2, Relu -> tmp1
            task 2 after [1]: loop 4 4 reduce 3 reduce 3 8
              r0: bool = [2, 0, 1, 0, 0]-1 in 0..8
              r1: bool = [0, 2, 0, 1, 0]-1 in 0..8
              r2: bool = And r0 r1
              r3: f16 = tmp1[128, 16, 64, 8, 1]-72 if r2
              r4: f16 = -inf
              r5: f16 = Where r2 r3 r4
              r6: f16 = reduce Max r5
              tmp0[32, 8, 0, 0, 1] = r6
            task 3 after [2]: gemm 1×16×8×8 of tmp0[0, 8, 1] and in3[0, 8, 1]ᵀ, bias in4, Relu -> tmp1
            task 4 after [3]: convolution of tmp1 and in5, plus tmp0, bias in6, Relu -> tmp2
            task 5 after [4]: loop reduce 16 8
              r0: f16 = tmp2[8, 1]
              r1: f32 = reduce Sum r0
              r2: f32 = 16.0
              r3: f32 = Div r1 r2
              r4: f16 = r3
              out0[0, 1] = r4
            scratch [1024, 1024, 256]
        "#]],
    );
}
