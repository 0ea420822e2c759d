//! The `telegpu` command.

use rustix::process::Signal;

use crate::support::desk::{Desk, Ran, read_f32};
use crate::support::process::{command, signal};
use crate::support::proxy::relay;
use crate::support::{Backend, Server, on_both_backends};

on_both_backends!(gemm_reads_and_writes_files, graph_run_runs_the_example, an_interrupt_frees_the_device);

fn desk_with_layer(server: &str) -> Desk {
    let desk = Desk::new(server);
    desk.write("layer.json", include_str!("../../examples/layer.json"));
    desk.write_f32("x.npy", "2, 3", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    desk.write_f32("w.npy", "2, 3", &[1.0, 0.0, -1.0, 0.5, 0.5, 0.5]);
    desk.write_f32("b.npy", "2,", &[1.0, 10.0]);
    desk
}

const RUN_LAYER: &str = "graph run layer.json --in x=x.npy --in weight=w.npy --in bias=b.npy";

async fn gemm_reads_and_writes_files(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = desk_with_layer(server.address());
    assert_eq!(
        desk.run("gemm x.npy w.npy --trans-b").expect(0, &backend.label()).stdout,
        "-2.0 3.0\n-2.0 7.5\n"
    );

    let ran =
        desk.run("gemm x.npy w.npy --trans-b -c b.npy --alpha -2 --beta 0.5 -o y.npy").expect(0, "ran on");
    assert_eq!(
        (ran.stdout.as_str(), read_f32(desk.open("y.npy"))),
        ("", (vec![2, 2], vec![4.5, -1.0, 4.5, -10.0]))
    );

    desk.run("gemm b.npy x.npy --dtype bf16 -o y.safetensors").expect(0, "");
    let file = std::fs::read(desk.path("y.safetensors")).unwrap();
    let result = safetensors::SafeTensors::deserialize(&file).unwrap().tensor("result").unwrap();
    // 41, 52 and 63.
    assert_eq!(
        (result.dtype(), result.shape(), result.data()),
        (safetensors::Dtype::BF16, &[3][..], &b"\x24\x42\x50\x42\x7c\x42"[..])
    );
    assert_eq!(server.device().await.leases, 0);
}

async fn graph_run_runs_the_example(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = desk_with_layer(server.address());
    desk.run(&format!("{RUN_LAYER} --repeat 7 -o out.npz")).expect(0, "for each of 7 runs");
    let mut archive = zip::ZipArchive::new(desk.open("out.npz")).unwrap();
    assert_eq!(read_f32(archive.by_name("y.npy").unwrap()), (vec![2, 2], vec![0.0, 13.0, 0.0, 17.5]));
}

async fn an_interrupt_frees_the_device(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = desk_with_layer(server.address());
    let mut telegpu = desk.command(&format!("{RUN_LAYER} --repeat 4000000000 -o out.npz")).spawn().unwrap();
    server.wait_until("the graph runs", |device| device.cache.unwrap().replays > 10).await;
    signal(telegpu.id(), Signal::INT);
    assert_eq!((telegpu.wait().unwrap().code(), desk.files()), (Some(130), 4));
    server.assert_unharmed().await;
}

#[tokio::test]
async fn an_interrupt_while_it_connects_leaves_no_lease() {
    let server = Server::start(Backend::Cpu, "");
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let desk = desk_with_layer(&listener.local_addr().unwrap().to_string());
    let mut telegpu = desk.command(&format!("{RUN_LAYER} --no-same-host -o out.npz")).spawn().unwrap();
    let (connection, _) = listener.accept().await.unwrap();
    signal(telegpu.id(), Signal::INT);
    relay(connection, server.address().to_owned()).await;
    assert_eq!(telegpu.wait().unwrap().code(), Some(130));
    assert_eq!(server.device().await.leases, 0);
}

#[tokio::test]
async fn mistakes_are_named_and_leave_the_output_alone() {
    let server = Server::start(Backend::Cpu, "--device-memory 1KiB");
    let desk = desk_with_layer(server.address());
    desk.write("y.npy", "precious");
    desk.write_f32("long.npy", "100, 1", &[1e6; 100]);
    desk.run("gemm x.npy w.npy -o y.npy")
        .expect(1, "A is 2×3 and B is 2×3: A's columns must equal B's rows. Did you mean --trans-b?");
    desk.run("gemm long.npy long.npy --trans-b -o y.npy").expect(1, "needs 39.1 KiB");
    desk.run("gemm long.npy long.npy --trans-a --dtype f16 -o y.npy").expect(1, "A: f16 cannot hold 1e6");
    desk.run("gemm b.npy b.npy --device 3 -o y.npy").expect(1, "no device 3");
    desk.run("gemm b.npy absent.npy -o y.npy").expect(1, "absent.npy: No such file");
    desk.run("gemm b.npy b.npy -o absent/y.npy").expect(1, "cannot write absent/y.npy");
    desk.run("gemm b.npy b.npy -o y.xlsx").expect(2, "must end in .npy, .npz");
    desk.run("gemm b.npy b.npy --beta 2").expect(2, "-c");
    desk.run("gemm b.npy b.npy --dtype int3").expect(2, "use one of f64, f32, f16, bf16");
    desk.run("gemm b.npy b.npy --server nowhere").expect(2, "HOST:PORT");
    desk.run("graph run layer.json --in x=x.npy").expect(2, r#"missing: "weight", "bias""#);
    desk.run(&format!("{RUN_LAYER} --in x=x.npy")).expect(2, "given twice");
    desk.run(&RUN_LAYER.replace("x=x.npy", "x=long.npy"))
        .expect(1, r#"the dimension "in" is 1 in input "x" but 3"#);
    desk.run("graph run x.npy").expect(1, "x.npy: the file is not UTF-8");
    assert_eq!(
        (std::fs::read_to_string(desk.path("y.npy")).unwrap().as_str(), desk.files()),
        ("precious", 6)
    );
}

#[tokio::test]
async fn an_unreachable_server_is_a_failure_and_a_finding() {
    let (_held, address) = crate::support::dead_address();
    let desk = desk_with_layer(&address);
    desk.run("gemm b.npy b.npy").expect(1, &format!("cannot reach the server at {address}"));
    assert!(desk.run("doctor").expect(1, "findings").stdout.contains("error CONNECTION_REFUSED"));
}

#[test]
fn every_command_has_an_example_in_its_help_and_is_completed() {
    let stdout = |words: &[String], ending: &str| {
        let output = command(&words[0]).args(&words[1..]).args(ending.split(' ')).output().unwrap();
        Ran::from(output).expect(0, "").stdout
    };
    let mut waiting = vec![vec!["telegpu".to_owned()], vec!["telegpud".to_owned()]];
    let mut seen = 0;
    while let Some(words) = waiting.pop() {
        let help = stdout(&words, "--help");
        let name = words.join(" ");
        assert!(help.split_once("Examples:").is_some_and(|(_, examples)| examples.contains(&name)), "{help}");
        assert!(
            stdout(&words[..1], "completions bash").contains(&words.join(",")) || words.len() > 2,
            "{name}"
        );
        let listed = help
            .lines()
            .skip_while(|line| !["Commands:", "Workloads:"].contains(line))
            .skip(1)
            .take_while(|line| !line.is_empty());
        let inner = listed
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|word| !["", "help"].contains(word));
        waiting.extend(inner.map(|word| [&words[..], &[word.to_owned()]].concat()));
        seen += 1;
    }
    assert!(seen > 20, "{seen}");
}
