//! Graph files, as people write them.

use telegpu_graph::{DType, Dim, Graph, GraphBuilder, GraphDef, Reason, Result};

/// Format 1, with every field that it has. It must open in every later release.
const FORMAT_1: &str = r#"{
  "version": 1,
  "comment": "größer",
  "inputs": [
    {"name": "x", "dtype": "f32", "shape": ["batch", 4], "comment": "rows"},
    {"name": "w", "dtype": "float32", "shape": [2, 4]}
  ],
  "nodes": [
    {"name": "y", "op": "Relu", "inputs": ["h"], "comment": "out of order"},
    {"name": "h", "op": "Gemm", "inputs": ["x", "w"], "trans_b": true, "alpha": 0.1}
  ],
  "outputs": ["y"]
}"#;

fn open(file: impl AsRef<[u8]>) -> Result<Graph> {
    Graph::check(&GraphDef::from_json(file)?)
}

fn expected() -> Result<Graph> {
    let graph: GraphBuilder = GraphBuilder::default();
    let x = graph.input("x", DType::F32, [Dim::from("batch"), Dim::from(4)]);
    let w = graph.input("w", DType::F32, [2, 4]);
    graph.op("Gemm", [x, w]).with("trans_b", true).with("alpha", 0.1).named("h").relu().output("y");
    Graph::check(&graph.definition())
}

#[test]
fn every_spelling_and_encoding_gives_the_same_graph() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{FEFF}{FORMAT_1}").encode_utf16().flat_map(unit))
    };
    for file in [
        FORMAT_1.into(),
        format!("\u{FEFF}{}", FORMAT_1.replace('\n', "\r\n")).into(),
        FORMAT_1.replace(r#""trans_b": true"#, r#""transB": 1"#).replace("Gemm", "gemm").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(open(file).unwrap(), expected().unwrap());
    }
}

#[test]
fn each_mistake_is_named() {
    use Reason::{GraphCycle, InvalidGraph, ShapeMismatch, ShapeOverflow, TypeMismatch};
    let fixed = FORMAT_1.replace(r#""batch""#, "3");
    for (right, wrong, reason, words) in [
        (r#""version": 1,"#, "", InvalidGraph, r#""version": 1"#),
        (r#""version": 1"#, r#""version": 2, "new": 0"#, InvalidGraph, "upgrade"),
        (r#"["y"]"#, r#"["y",]"#, InvalidGraph, "line 12"),
        (r#""outputs""#, r#""output""#, InvalidGraph, "unknown field `output`"),
        ("float32", "int", InvalidGraph, "use one of f64, f32"),
        ("[2, 4]", "[-1, 4]", InvalidGraph, "a name such as"),
        ("[2, 4]", r#"["2", 4]"#, InvalidGraph, "without quotes"),
        ("[2, 4]", "[9223372036854775807, 4]", ShapeOverflow, r#"input "w""#),
        ("[2, 4]", "[4, 2]", ShapeMismatch, "leave out trans_b"),
        ("float32", "f16", TypeMismatch, r#"node "h": the operands are f32 and f16"#),
        ("alpha", "alhpa", InvalidGraph, "it has alpha, beta, trans_a, trans_b"),
        ("0.1", r#""0.1""#, InvalidGraph, "must be a number"),
        ("0.1", r#"0.1, "alpha": 2"#, InvalidGraph, "given twice"),
        ("true", "2", InvalidGraph, "is a flag"),
        (r#"["h"]"#, r#"["h", "h"]"#, InvalidGraph, "Relu takes 1 input, not 2"),
        (r#""name": "w""#, r#""name": "x""#, InvalidGraph, "used twice"),
        (r#"["x", "w"]"#, r#"["y", "w"]"#, GraphCycle, r#""y", "h""#),
    ] {
        let error = open(fixed.replace(right, wrong)).unwrap_err();
        assert!(error.reason() == reason && error.message().contains(words), "{wrong}: {error:?}");
    }
}

#[cfg(unix)]
#[test]
fn a_kernel_file_must_lie_in_the_graphs_folder() {
    let root =
        std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("kernels-{}", std::process::id()));
    let folder = root.join("graph");
    std::fs::create_dir_all(folder.join("kernels")).unwrap();
    let secret = root.join("secret.txt");
    std::fs::write(&secret, "secret").unwrap();
    std::fs::write(folder.join("kernels/add.cu"), "code").unwrap();
    std::os::unix::fs::symlink(&secret, folder.join("link.cu")).unwrap();
    std::os::unix::fs::symlink(&root, folder.join("up")).unwrap();

    for (key, attribute) in [("source_file", "source"), ("ptx_file", "ptx")] {
        let open = |name: &str| {
            let node = format!(r#"{{"name": "k", "op": "Kernel", "{key}": "{name}"}}"#);
            let file = format!(r#"{{"version": 1, "inputs": [], "nodes": [{node}], "outputs": []}}"#);
            std::fs::write(folder.join("graph.json"), file).unwrap();
            GraphDef::from_file(folder.join("graph.json"))
        };
        assert_eq!(open("kernels/add.cu").unwrap().nodes[0].attributes[attribute], "code".to_owned().into());
        for name in ["../secret.txt", secret.to_str().unwrap(), "link.cu", "up/secret.txt"] {
            let error = open(name).unwrap_err();
            assert!(error.message().contains("inside the graph's folder"), "{name}: {error}");
        }
    }
    std::fs::remove_dir_all(root).unwrap();
}
