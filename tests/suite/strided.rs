//! Reads and writes of the elements that an offset and strides pick.

use telegpu_client::DType::*;
use telegpu_client::{GraphBuilder, HostTensor, Reason, Value};

use crate::support::{Backend, Server, assert_refused, counting, on_both_backends, tensor};

on_both_backends!(views_are_read_and_written, views_that_leave_their_tensor_are_refused);

const ELEMENTS: i64 = 24;

#[derive(Clone, Copy, Debug)]
struct View {
    shape: [i64; 2],
    strides: [i64; 2],
    offset: i64,
}

impl View {
    fn of(self, node: Value) -> Value {
        node.with("shape", self.shape).with("strides", self.strides).with("offset", self.offset)
    }

    fn positions(self) -> Vec<i64> {
        let [rows, columns] = self.shape;
        let position = |at| self.offset + at / columns * self.strides[0] + at % columns * self.strides[1];
        (0..rows * columns).map(position).collect()
    }
}

async fn views_are_read_and_written(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let block = View { shape: [2, 3], strides: [6, 1], offset: 7 };
    let transposed = View { shape: [3, 2], strides: [2, -12], offset: 13 };
    let across_rows = View { shape: [2, 2], strides: [7, 1], offset: 6 };
    for view in [block, transposed, across_rows] {
        for shift in [None, Some(-1), Some(2), Some(1000)] {
            let builder = GraphBuilder::default();
            let x = builder.input("x", F32, [4, 6]);
            let shifted = shift.map(|_| builder.input("shift", I64, [1]));
            let part = view.of(builder.op("AsStrided", Vec::from_iter([x].into_iter().chain(shifted))));
            let new = part + builder.scalar(F32, 100.0);
            part.output("part");
            view.of(builder.op("AsStridedScatter", Vec::from_iter([x, new].into_iter().chain(shifted))))
                .output("copy");
            view.of(builder.op("AssignStrided", [builder.input("state", F32, [ELEMENTS as u64]), new]));

            let state = gpu.upload(&counting(ELEMENTS as u64, 0)).unwrap();
            let counts = Vec::from_iter((0..ELEMENTS).map(|count| count as f64));
            let mut launch = gpu.build_graph(&builder).unwrap().launch().input("state", &state);
            if let Some(shift) = shift {
                launch = launch.input("shift", HostTensor::new([1], [shift]).unwrap());
            }
            let results = launch.input("x", tensor(F32, &[4, 6], &counts)).await.unwrap();

            let written = view.positions();
            let shift = shift.unwrap_or(0).min(ELEMENTS - 1 - written.iter().max().unwrap());
            let read = Vec::from_iter(written.iter().map(|&position| (position + shift) as f64));
            let mut copy = counts.clone();
            let mut assigned = counts;
            for (&position, &value) in written.iter().zip(&read) {
                copy[value as usize] += 100.0;
                assigned[position as usize] = value + 100.0;
            }
            let case = format!("{view:?} by {shift}");
            let shape = view.shape.map(|extent| extent as u64);
            assert_eq!(results.get("part").unwrap(), &tensor(F32, &shape, &read), "{case}");
            assert_eq!(results.get("copy").unwrap(), &tensor(F32, &[4, 6], &copy), "{case}");
            assert_eq!(state.download().await.unwrap(), tensor(F32, &[ELEMENTS as u64], &assigned), "{case}");
        }
    }
}

async fn views_that_leave_their_tensor_are_refused(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for (op, strides, offset, words) in [
        ("AsStrided", [6, 1], 16, "reaches from element 16 to 24"),
        ("AsStrided", [-6, 1], 5, "reaches from element -1"),
        ("AsStrided", [i64::MAX, i64::MAX], 0, "reaches from"),
        ("AsStridedScatter", [6, 1], -1, "reaches from element -1"),
        ("AsStridedScatter", [2, 1], 0, "overlap"),
        ("AssignStrided", [0, 1], 0, "overlap"),
    ] {
        let builder = GraphBuilder::default();
        let x = builder.input("x", F32, [ELEMENTS as u64]);
        let operands = if op == "AsStrided" { vec![x] } else { vec![x, builder.scalar(F32, 1.0)] };
        View { shape: [2, 3], strides, offset }.of(builder.op(op, operands)).output("y");
        assert_refused(gpu.build_graph(&builder).map(drop), Reason::ShapeMismatch, words);
    }
}
