//! Callers' own kernels.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value as Json, json};
use telegpu_client::DType::{F16, F32};
use telegpu_client::inspection::EditEffect;
use telegpu_client::{Client, Graph, GraphBuilder, Options, Reason, Result, Value};

use crate::support::desk::Desk;
use crate::support::process::command;
use crate::support::{Backend, Server, assert_refused, counting, filled};

const ADD: &str = include_str!("../../examples/vector_add.cu");
const ADD_ARGUMENTS: [&str; 4] = ["$0", "$1", "$out", "size($out)"];
const STORE_PTX: &str = ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry store(.param .u64 out, .param .f32 value) {\n\
    .reg .u64 %address;\n.reg .f32 %value;\nld.param.u64 %address, [out];\nld.param.f32 %value, [value];\nst.f32 [%address], %value;\nret;\n}\n";

async fn private(server: &Server) -> Client {
    Options::default().own_kernels(true).connect(server.address()).await.unwrap()
}

/// `y = kernel(x, x)`.
async fn graph_of(
    gpu: &Client,
    source: &str,
    entry: &str,
    arguments: &[&str],
    adjust: fn(Value) -> Value,
) -> Result<Graph> {
    let builder = GraphBuilder::default();
    let x = builder.input("x", F32, ["n"]);
    adjust(builder.kernel(source, entry, [x, x], arguments)).output("y");
    let graph = gpu.build_graph(&builder)?;
    graph.ready().await.map(|()| graph)
}

#[tokio::test]
async fn the_cpu_refuses_them_but_gives_private_workers() {
    let server = Server::start(Backend::Cpu, "--max-private-workers 1");
    let gpu = private(&server).await;
    assert_refused(
        graph_of(&gpu, ADD, "vector_add", &ADD_ARGUMENTS, |y| y).await.map(drop),
        Reason::Unsupported,
        "cpu:0 is a CPU",
    );
    assert_refused(
        graph_of(&gpu, &" ".repeat((1 << 20) + 1), "k", &[], |y| y).await.map(drop),
        Reason::LimitExceeded,
        "1.0 MiB",
    );
    assert_refused(
        graph_of(&gpu, ADD, "vector_add", &["$2"], |y| y).await.map(drop),
        Reason::InvalidGraph,
        "needs input 2",
    );

    let held = gpu.upload(&counting(3, 0)).unwrap();
    assert_eq!((held.download().await.unwrap(), server.device().await.tensors), (counting(3, 0), 0));
    let another = async || Options::default().own_kernels(true).connect(server.address()).await.map(drop);
    assert_refused(another().await, Reason::QueueFull, "--max-private-workers");
    gpu.close().await.unwrap();
    crate::support::eventually("the worker is given back", async || another().await.is_ok()).await;
}

mod nvrtc {
    use telegpu_cuda::libraries::{Inventory, Surroundings};

    use super::*;

    fn compile(source: &str, entry: &str, memory_bytes: u64) -> Option<Json> {
        let code = json!({"language": "CudaCpp", "text": source, "entry": entry});
        let mut compiler = command("telegpud")
            .arg("compile")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let libraries = Inventory::search(&Surroundings::here(None)).choose(None);
        let request = json!({"code": code, "architecture": 90, "libraries": libraries, "memory_bytes": memory_bytes, "seconds": 60});
        compiler.stdin.take().unwrap().write_all(request.to_string().as_bytes()).unwrap();
        serde_json::from_slice(&compiler.wait_with_output().unwrap().stdout).ok()
    }

    fn error(source: &str, entry: &str) -> String {
        compile(source, entry, 2 << 30).unwrap()["Err"]["message"].as_str().expect("it compiled").to_owned()
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_compiler_reads_signatures_and_numbers_lines() {
        let parameters = |source, entry| {
            let outcome = compile(source, entry, 2 << 30).unwrap();
            Vec::from_iter(
                outcome["Ok"]["parameters"]
                    .as_array()
                    .unwrap_or_else(|| panic!("{outcome}"))
                    .iter()
                    .map(|parameter| parameter["name"].clone()),
            )
        };
        assert_eq!(parameters(ADD, "vector_add"), ["float const*", "float const*", "float*", "long long"]);
        assert_eq!(
            parameters(
                "template <class T> __global__ void fill(T *__restrict__ x, T v) { *x = sin(v); }",
                "fill<double>"
            ),
            ["double*", "double"]
        );
        for (source, entry, words) in [
            (
                "__global__ void k(float *x) {\n\n  x[0] = y;\n}",
                "k",
                r#"kernel.cu(3): error: identifier "y" is undefined"#,
            ),
            (ADD, "vector_sub", "entry must name one __global__ function"),
        ] {
            assert!(error(source, entry).contains(words), "{}", error(source, entry));
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_compiler_sees_no_file_and_has_bounded_memory() {
        let mut secret = tempfile::NamedTempFile::new().unwrap();
        secret.write_all(b"__global__ void k() {}").unwrap();
        let path = secret.path().display();
        for source in [format!("#include \"{path}\""), format!("#define F \"{path}\"\n#inc\\\nlude F")] {
            assert!(error(&source, "k").contains("cannot include files"), "{}", error(&source, "k"));
        }
        assert!(
            error(
                &format!("#if !__has_include(\"{path}\")\n#error unseen\n#endif\n__global__ void k() {{}}"),
                "k"
            )
            .contains("unseen")
        );

        let doubling =
            String::from_iter((0..17).map(|level| format!("#define M{} M{level} M{level}\n", level + 1)));
        let greedy = format!(
            "#define M0 static_assert(sizeof(int[2][3]) > 1);\n{doubling}M17 __global__ void k() {{}}"
        );
        let compiles = |memory_bytes| {
            compile(&greedy, "k", memory_bytes).is_some_and(|outcome| outcome.get("Ok").is_some())
        };
        assert_eq!([compiles(2 << 30), compiles(32 << 20)], [true, false]);
    }
}

mod cuda {
    use super::*;

    #[tokio::test]
    #[ignore = "needs an NVIDIA GPU"]
    async fn a_kernel_runs_beside_a_gemm_and_is_compiled_once() {
        let server = Server::start(Backend::Cuda, "");
        let desk = Desk::new(server.address());
        desk.write("graph.json", include_str!("../../examples/kernel_and_gemm.json"));
        desk.write("vector_add.cu", ADD);
        desk.write_f32("a.npy", "2, 2", &[1.0, 2.0, 3.0, 4.0]);
        assert_eq!(
            desk.run("graph run graph.json --in a=a.npy --in b=a.npy").expect(0, "cuda:0").stdout,
            "8.0 12.0\n18.0 26.0\n"
        );
        let table = desk.run("graph inspect graph.json --dim n=100 --profile").expect(0, "").stdout;
        assert!(
            table.lines().last().is_some_and(|row| row.contains("40×1×1") && row.contains("vector_add")),
            "{table}"
        );

        let gpu = private(&server).await;
        let graph = graph_of(&gpu, ADD, "vector_add", &ADD_ARGUMENTS, |y| y).await.unwrap();
        for length in [0, 1, 100_001] {
            let y = graph.launch().input("x", filled(F32, &[length], 2.0)).await.unwrap();
            assert!(y.get("y").unwrap() == &filled(F32, &[length], 4.0));
        }
        assert_eq!(gpu.connection().server_info().await.unwrap().compilations, 1);
        assert_refused(
            graph_of(&server.client().await, ADD, "vector_add", &ADD_ARGUMENTS, |y| y).await.map(drop),
            Reason::Unsupported,
            "own_kernels",
        );
    }

    #[tokio::test]
    #[ignore = "needs an NVIDIA GPU"]
    async fn ptx_writes_state_and_its_arguments_change_in_place() {
        let server = Server::start(Backend::Cuda, "");
        let gpu = private(&server).await;
        let (builder, state) = (GraphBuilder::default(), gpu.upload(&counting(2, 0)).unwrap());
        let store = builder
            .op("Kernel", [builder.bound("state", &state)])
            .named("store")
            .with("ptx", STORE_PTX)
            .with("entry", "store");
        store
            .with("arguments", ["$0", "7.5"])
            .with("writes", 0)
            .with("block", 1)
            .with("grid", 1)
            .with("shared_bytes", 60_000);
        let graph = gpu.build_graph(&builder).unwrap();
        graph.launch().await.unwrap();
        assert_eq!(state.download().await.unwrap().to_f64_vec(), [7.5, 1.0]);
        assert_eq!(
            graph.edit().set("store", "arguments", ["$0", "-2"]).await.unwrap().effect,
            EditEffect::UpdatedInPlace
        );
        assert_refused(
            graph.edit().set("store", "arguments", ["$0"]).await,
            Reason::InvalidKernel,
            "takes 2 arguments, not 1",
        );
        graph.launch().await.unwrap();
        assert_eq!(state.download().await.unwrap().to_f64_vec(), [-2.0, 1.0]);
    }

    #[tokio::test]
    #[ignore = "needs an NVIDIA GPU"]
    async fn mistakes_are_named_and_the_lease_goes_on() {
        let server = Server::start(Backend::Cuda, "");
        let gpu = private(&server).await;
        let refused = async |source, arguments: &[&str], adjust, words| {
            assert_refused(
                graph_of(&gpu, source, "vector_add", arguments, adjust).await.map(drop),
                Reason::InvalidKernel,
                words,
            );
        };
        refused("\n__global__ void vector_add() { oops; }", &[], |y| y, "kernel.cu(2)").await;
        refused(
            ADD,
            &["$0", "$1", "$out"],
            |y| y,
            "vector_add(float const*, float const*, float*, long long) takes 4 arguments",
        )
        .await;
        refused(ADD, &["$0", "$1", "$out", "0.5"], |y| y, "must be long long, but is the number 0.5").await;
        refused(ADD, &["$0", "7", "$out", "1"], |y| y, "argument 1").await;
        refused(ADD, &["$out", "$1", "$0", "1"], |y| y, "must write").await;
        refused(ADD, &ADD_ARGUMENTS, |y| y.with("dtype", F16), "must be float*, but is a tensor of f16")
            .await;
        refused(ADD, &ADD_ARGUMENTS, |y| y.with("block", 2048), "CUDA allows 1024").await;
        let graph = graph_of(&gpu, ADD, "vector_add", &ADD_ARGUMENTS, |y| y).await.unwrap();
        assert_eq!(
            graph.launch().input("x", counting(1, 4)).await.unwrap().get("y").unwrap(),
            &counting(1, 8)
        );

        let hurried = Server::start(Backend::Cuda, "--max-compile-time 1ms");
        assert_refused(
            graph_of(&private(&hurried).await, ADD, "vector_add", &ADD_ARGUMENTS, |y| y).await.map(drop),
            Reason::LimitExceeded,
            "--max-compile-time",
        );
    }

    #[tokio::test]
    #[ignore = "needs an NVIDIA GPU"]
    async fn bad_ptx_is_refused_with_its_line() {
        let server = Server::start(Backend::Cuda, "");
        let builder = GraphBuilder::default();
        let broken = builder
            .op("Kernel", [builder.input("x", F32, [1])])
            .with("ptx", STORE_PTX.replace("st.f32", "stash"))
            .with("entry", "store");
        broken.with("arguments", ["$out", "1"]).output("y");
        assert_refused(
            private(&server).await.build_graph(&builder).unwrap().ready().await,
            Reason::InvalidKernel,
            "line 9",
        );
        server.assert_unharmed().await;
    }
}
