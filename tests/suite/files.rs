//! Tensor files, as users save them.

use crate::support::desk::Desk;
use crate::support::{Backend, Server};

const MATRIX: [f32; 6] = [1.0, -2.0, 3.0, 4.0, 5.0, 6.0];

fn bytes<const N: usize>(values: [f32; 6], encode: fn(f32) -> [u8; N]) -> Vec<u8> {
    values.map(encode).concat()
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn desk(server: &Server) -> Desk {
    let desk = Desk::new(server.address());
    desk.write_f32("identity.npy", "3, 3", &[1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
    let header = r#"{"__metadata__":{"format":"pt"},"flags":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
        "layer.0:weight":{"dtype":"F32","shape":[2,3],"data_offsets":[1,25]}}"#;
    desk.write(
        "model.safetensors",
        safetensors(header, &[&[1][..], &bytes(MATRIX, f32::to_le_bytes)].concat()),
    );
    desk
}

#[tokio::test]
async fn every_form_of_a_matrix_gives_the_same_result() {
    let server = Server::start(Backend::Cpu, "");
    let desk = desk(&server);
    let upper_half = |value: f32| ((value.to_bits() >> 16) as u16).to_le_bytes();
    desk.write_npy(
        "fortran.npy",
        "<f4",
        true,
        "2, 3",
        &bytes([1.0, 4.0, -2.0, 5.0, 3.0, 6.0], f32::to_le_bytes),
    );
    desk.write_npy(
        "big-endian.npy",
        ">f8",
        false,
        "2, 3",
        &bytes(MATRIX, |value| f64::from(value).to_be_bytes()),
    );
    desk.write_npy(
        "integers.npy",
        "<i2",
        false,
        "2, 3",
        &bytes(MATRIX, |value| (value as i16).to_le_bytes()),
    );
    desk.write_npy("void.npy", "|V2", false, "2, 3", &bytes(MATRIX, upper_half));
    desk.write_f32("at 12:30.bin", "2, 3", &MATRIX);
    desk.write(
        "one.safetensors",
        safetensors(
            r#"{"w":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}"#,
            &bytes(MATRIX, upper_half),
        ),
    );
    desk.write("sheet.csv", "\u{FEFF}Results;;\r\nx;y;z\r\n1,0;-2;3;\r\n4;5;6;\r\n");
    for (source, flags, note) in [
        ("sheet.csv", "", r#"left out row 2, "x;y;z""#),
        ("fortran.npy", "", ""),
        ("big-endian.npy", "", "A is f64, B is f32; computing in f64"),
        ("integers.npy", "", "A is i16, B is f32; computing in f32"),
        ("void.npy", "--dtype bf16", ""),
        ("at 12:30.bin", "", ""),
        ("one.safetensors", "", "A is bf16, B is f32; computing in f32"),
        ("model.safetensors:layer.0:weight", "", ""),
    ] {
        let output = desk.command(&format!("gemm {flags}")).args([source, "identity.npy"]).output().unwrap();
        assert_eq!(
            crate::support::desk::Ran::from(output).expect(0, note).stdout,
            "1.0 -2.0 3.0\n4.0 5.0 6.0\n",
            "{source}"
        );
    }
}

#[tokio::test]
async fn an_unusable_file_is_named_with_its_cause() {
    let server = Server::start(Backend::Cpu, "");
    let desk = desk(&server);
    desk.write_f32("short.npy", "1000000, 1000000", &MATRIX);
    desk.write_f32("overflow.npy", "4611686018427387904, 8", &[]);
    desk.write_npy("objects.npy", "|O", false, "1,", b"pickle");
    desk.write_npy("complex.npy", "<c8", false, "1,", &[0; 8]);
    desk.write_npy("void.npy", "|V2", false, "1,", &[0; 2]);
    desk.write("empty.npy", "");
    desk.write("text.npy", "1 2 3\n4 5\n");
    desk.write("pointer.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    desk.write(
        "broken.safetensors",
        safetensors(r#"{"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,20]}}"#, &[0; 20]),
    );
    for (source, words) in [
        ("short.npy", "short.npy: the file is cut short: it has 24 of 4000000000000 bytes"),
        ("overflow.npy", "check the shape"),
        ("objects.npy", "Python objects"),
        ("complex.npy", r#"its type is "<c8""#),
        ("void.npy", "--dtype bf16"),
        ("empty.npy", "is empty"),
        ("text.npy", "row 2, column 3 is empty"),
        ("identity.npy:x", "holds one tensor"),
        ("pointer.safetensors", "git lfs pull"),
        ("broken.safetensors", "header is damaged"),
        ("model.safetensors", r#"FILE:NAME. They are "flags", "layer.0:weight""#),
        ("model.safetensors:weight", r#"no tensor "weight"; it has "layer.0:weight", "flags""#),
    ] {
        desk.run(&format!("gemm {source} identity.npy")).expect(1, words);
    }
}
