//! The check of answers, behind a network that changes them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{BRIEFLY, bench, json, number, over_tcp};
use crate::support::desk::Desk;
use crate::support::{Backend, Server};

/// The one element of `x.npy`, and of all that is computed from it here.
const RIGHT: f32 = 1234.5;

/// Replaces bytes that pass in one direction, once they have passed `spared` times.
struct Fault {
    to_server: bool,
    spared: usize,
    length: usize,
    finds: fn(&[u8]) -> bool,
    change: fn(&mut [u8]),
}

fn wrong_value(spared: usize) -> Fault {
    Fault {
        to_server: false,
        spared,
        length: 4,
        finds: |bytes| bytes == RIGHT.to_le_bytes(),
        change: |bytes| bytes.copy_from_slice(&1234.75_f32.to_le_bytes()),
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, fault: Option<Arc<(Fault, AtomicUsize)>>) {
    let mut buffer = vec![0; 1 << 16];
    to.set_nodelay(true).unwrap();
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if let Some((fault, seen)) = fault.as_deref() {
            for start in 0..(length + 1).saturating_sub(fault.length) {
                let bytes = &mut buffer[start..][..fault.length];
                if (fault.finds)(bytes) && seen.fetch_add(1, Relaxed) >= fault.spared {
                    (fault.change)(bytes);
                }
            }
        }
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    drop(to.shutdown(Shutdown::Both));
}

fn desk_behind(server: &Server, fault: Fault) -> Desk {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = server.address().to_owned();
    let desk = Desk::new(&listener.local_addr().unwrap().to_string());
    desk.write_f32("x.npy", "1, 1", &[RIGHT]);
    desk.write_f32("one.npy", "1, 1", &[1.0]);
    desk.write("layer.json", include_str!("../../../examples/layer.json"));
    desk.write_f32("zero.npy", "1,", &[0.0]);
    let fault = Arc::new((fault, AtomicUsize::new(0)));
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&server) else { return };
            for (from, to, to_server) in [(&near, &far, true), (&far, &near, false)] {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                let fault = (fault.0.to_server == to_server).then(|| fault.clone());
                std::thread::spawn(move || relay(from, to, fault));
            }
        }
    });
    desk
}

#[tokio::test]
async fn a_wrong_answer_fails_the_run_in_every_workload() {
    let server = Server::start(Backend::Cpu, "");
    let wrong_element = "element 0 is 1234.75, not 1234.5";
    for (workload, words) in [
        ("gemm -a x.npy -b one.npy", wrong_element),
        ("gemm -a x.npy -b one.npy --inline", wrong_element),
        ("launch --in a=x.npy --in b=one.npy", wrong_element),
        ("launch layer.json --in x=x.npy --in weight=one.npy --in bias=zero.npy", wrong_element),
        ("upload --file x.npy", wrong_element),
        ("download --file x.npy", "byte 1 differs"),
    ] {
        // The answer of the set-up is right.
        let desk = desk_behind(&server, wrong_value(1));
        let report = json(over_tcp(&desk, &format!("bench {workload} {BRIEFLY} --json")).expect(1, words));
        assert!(number(&report, "check/wrong") > 0.0 && number(&report, "errors") == 0.0, "{workload}");
    }
    let report =
        bench(&desk_behind(&server, wrong_value(0)), &format!("upload --file x.npy --no-check {BRIEFLY}"));
    assert_eq!(report["check"]["method"], "none: --no-check");
}

#[tokio::test]
async fn an_earlier_right_answer_does_not_cover_for_requests_that_write_nothing() {
    // A GEMM's output handle is field 9, and stands before the double of field 11, which is 1.
    let misdirected = Fault {
        to_server: true,
        spared: 1,
        length: 11,
        finds: |bytes| bytes[0] == 9 << 3 && bytes[2] == (11 << 3) + 1 && bytes[3..] == 1_f64.to_le_bytes(),
        change: |bytes| bytes[1] = 127,
    };
    let server = Server::start(Backend::Cpu, "");
    let desk = desk_behind(&server, misdirected);
    over_tcp(&desk, &format!("bench gemm -a x.npy -b one.npy {BRIEFLY}"))
        .expect(1, "element 0 is -57344.0, not 1234.5");
}
