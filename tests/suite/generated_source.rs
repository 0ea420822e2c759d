//! The generated kernels compile with a real NVRTC, for the oldest and the newest card that it knows. No GPU is needed.

mod nvrtc {
    use std::collections::HashMap;

    use telegpu_client::DType::{self, *};
    use telegpu_client::{GraphBuilder, GraphDef};
    use telegpu_compiler::Compiler;
    use telegpu_cuda::CudaCompiler;
    use telegpu_cuda::libraries::{Inventory, Surroundings};
    use telegpu_graph::{Graph, Known};
    use telegpu_hub::{HubFolder, Sequence};

    fn compile_all(definitions: &[GraphDef]) {
        compile_also_for(&[], definitions);
    }

    fn compile_also_for(more_targets: &[i32], definitions: &[GraphDef]) {
        let libraries = Inventory::search(&Surroundings::here(None)).choose(None);
        let targets = CudaCompiler::targets(&libraries).unwrap();
        for sm in
            [targets[0].max(52), targets[targets.len() - 1]].into_iter().chain(more_targets.iter().copied())
        {
            let compiler = CudaCompiler::for_card(&libraries, sm, 132).unwrap();
            for (number, definition) in definitions.iter().enumerate() {
                let graph = Graph::check(definition).unwrap();
                let specs = graph.complete_specs(&vec![None; graph.inputs().len()], &HashMap::new()).unwrap();
                let inputs = Vec::from_iter(specs.into_iter().map(Known::from));
                let plan = compiler.plan(&graph, &inputs, &vec![false; graph.outputs().len()]).unwrap();
                if let Err(error) = compiler.compile(&plan) {
                    panic!("graph {number} for sm_{sm}: {error}\n{plan}");
                }
            }
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn random_graphs_compile() {
        let seeds = if std::env::var_os("TELEGPU_TEST_ALL").is_some() { 240 } else { 16 };
        let graph = |seed: u64| crate::random_graphs::definition(seed, DType::FLOATS[seed as usize % 4], 14);
        compile_all(&Vec::from_iter((0..seeds).map(graph)));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn partial_and_spared_writes_compile() {
        let graph = |seed: u64| {
            let builder = GraphBuilder::default();
            crate::state::partial_writes(&builder, seed, [F32, BF16, I8][seed as usize % 3]);
            builder.input("table", F16, [9]).gather(builder.input("ids", I32, [1000]), 0).output("rows");
            builder.spare_state(builder.input("flag", Bool, [1]));
            builder.definition()
        };
        compile_all(&Vec::from_iter((0..6).map(graph)));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_hub_model_compiles_and_has_attention_as_one_kernel() {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in crate::serving::text::hub::files(".", false) {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        let libraries = Inventory::search(&Surroundings::here(None)).choose(None);
        let compiler = CudaCompiler::for_card(&libraries, 90, 132).unwrap();
        for dtype in [F16, F32] {
            let built = HubFolder::open(folder.path(), None).unwrap().build(Some(dtype)).unwrap();
            let graph = Graph::check(&built.definition).unwrap();
            let text = Sequence { ids: vec![0; 32], ..Sequence::default() };
            let packed = built.vocabulary.pack(&[&text; 64]).unwrap();
            let known = packed
                .iter()
                .zip(0..)
                .map(|(values, input)| graph.known_input(input, values.spec(), Some(values)).unwrap());
            let inputs =
                Vec::from_iter(known.chain(built.weights.iter().map(|weight| weight.spec().clone().into())));
            let plan = compiler.plan(&graph, &inputs, &[false]).unwrap();
            assert_eq!(plan.to_string().contains(": attention"), dtype == F16, "{plan}");
            compiler.compile(&plan).map(drop).unwrap();
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn layers_compile() {
        use crate::layers::{CONVOLUTIONS, SCATTERS, convolution, scatter, suppression};
        let convolutions = CONVOLUTIONS.into_iter().map(|case| convolution(F16, case));
        let scatters = SCATTERS.into_iter().map(|(dtype, reduction)| scatter(dtype, reduction));
        compile_all(&Vec::from_iter(convolutions.chain(scatters).chain([suppression()])));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_gradients_of_attention_compile() {
        compile_also_for(&[90], &crate::gradients::ATTENTIONS.map(|case| case.definition()));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn sorts_compile() {
        let sort = |(number, (shape, axis, k)): (usize, (&[u64], usize, u64))| {
            crate::sorting::definition([F16, I8, F64][number % 3], shape, axis, k, number % 2 == 0)
        };
        compile_all(&Vec::from_iter(crate::sorting::CASES.into_iter().enumerate().step_by(4).map(sort)));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_mapping_compiles_with_wide_indices_too() {
        let lines = |(dtype, shape): (DType, [u64; 3])| {
            let builder = GraphBuilder::default();
            let x = builder.input("x", dtype, shape);
            (x - x.reduce_max(&[1])).reduce_sum(&[1]).output("sum");
            x.arg_max(1).output("largest");
            x.cum_sum(1).output("sums");
            x.transpose(&[0, 2, 1]).abs().output("turned");
            builder.definition()
        };
        let shapes = [
            (BF16, [4096, 768, 1]),
            (I8, [1, 1 << 33, 1]),
            (F64, [1, 1 << 20, 64]),
            (I32, [3, 1001, 1 << 31]),
        ];
        compile_all(&shapes.map(lines));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_conversion_and_attention_compiles() {
        let builder = GraphBuilder::default();
        for from in DType::ALL {
            let x = builder.input(from.name(), from, [64]);
            DType::ALL.into_iter().for_each(|to| _ = x.cast(to).output(&format!("{from}_to_{to}")));
        }
        for (dtype, width, mask) in [(F16, 32, None), (BF16, 64, Some(Bool)), (F16, 128, Some(F32))] {
            let q = Some(builder.input(&format!("q{width}"), dtype, [1, 2, 100, width]));
            let mask = mask.map(|mask| builder.input(&format!("mask{width}"), mask, [100]));
            builder
                .op("Attention", [q, q, q, mask])
                .with("is_causal", width == 64)
                .output(&format!("mixed{width}"));
        }
        let cache = builder.input("cache", BF16, [1, 2, 4096, 128]);
        builder.input("query", BF16, [1, 8, 1, 128]).attention(cache, cache).output("decoded");
        for dtype in [F16, F32] {
            let tokens = builder.input(&format!("tokens_{dtype}"), dtype, [1, 2, 1000, 64]);
            let lengths = builder.input(&format!("lengths_{dtype}"), I32, [20]);
            tokens.packed_attention(tokens, tokens, lengths, 100).output(&format!("packed_{dtype}"));
        }
        let long = Some(builder.input("long", F16, [1, 8, 1024, 256]));
        builder
            .op("Attention", [long, long, long, Some(builder.input("padding", Bool, [1024]))])
            .output("surveyed");
        // Attention has products of its own on sm_90.
        compile_also_for(&[90], &[builder.definition()]);
    }
}
