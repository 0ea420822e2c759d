use futures_util::future::join_all;
use telegpu_client::{DType, HostTensor, Reason};

use super::onnx::{Onnx, embedder, indirect_embedder, linear};
use super::{BATCHED, Jam, Shop, Text};
use crate::support::{Backend, assert_refused, filled, on_both_backends, tensor};

on_both_backends!(
    requests_that_pile_up_share_a_run_and_each_gets_its_own_rows,
    mixed_traffic_hits_the_cache_and_memory_stays_flat,
    a_bad_request_does_not_fail_its_batch,
    without_padding_only_equal_shapes_share_a_run,
    a_model_without_batching_runs_each_request_alone_and_reuses_its_instance,
    what_is_empty_or_larger_than_any_bucket_runs_as_it_is,
    every_axis_of_the_length_is_padded_with_its_value_and_trimmed,
    callers_that_left_are_dropped_and_the_queue_is_bounded,
    tensors_of_many_chunks_pass_through_a_small_arena,
);

async fn requests_that_pile_up_share_a_run_and_each_gets_its_own_rows(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &embedder(1.0), BATCHED);
    let (mut jam, mut replies) = (Jam::start(&shop.connection).await, Vec::new());
    // The first is on its way before the others come. Of those, the fourth does not fit any more, but the fifth does.
    let texts = [(1, 3), (2, 9), (1, 1), (3, 4), (3, 16), (1, 5)]
        .map(|(rows, length)| Text::new(length, rows, length));
    for text in &texts {
        replies.push(jam.send(text.request(&model)).await);
    }
    drop(jam);
    let replies = Vec::from_iter(join_all(replies).await.into_iter().map(|reply| reply.unwrap().unwrap()));
    texts.iter().zip(&replies).for_each(|(text, reply)| text.check(1.0, reply));
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.batch_size)), [1, 7, 7, 7, 3, 7]);
    assert!(replies.iter().all(|reply| reply.is_cache_hit && reply.run.device == backend.label()));
    assert!(replies.iter().all(|reply| !reply.run.device_time.is_zero()));
}

/// Only on the CPU is so small a model costly.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_load_a_costly_batch_stops_at_a_bucket_that_it_fills() {
    let model = Onnx::default()
        .input("x", DType::F32, "batch 16384")
        .weight("w", filled(DType::F32, &[16384, 512], 1.0));
    let config = "instances = 1\n[batching]\nmax_batch_size = 32";
    let (shop, model) = Shop::of(Backend::Cpu, "", &model.node("y MatMul x w").output("y").file(), config);
    let mut jam = Jam::start(&shop.connection).await;
    let mut replies = Vec::new();
    for number in 0..24 {
        replies
            .push(jam.send(model.infer().input("x", &filled(DType::F32, &[1, 16384], number.into()))).await);
    }
    drop(jam);
    let mut sizes = Vec::new();
    for (number, reply) in (0..).zip(join_all(replies).await) {
        let reply = reply.unwrap().unwrap();
        assert_eq!(reply.get("y").unwrap(), &filled(DType::F32, &[1, 512], f64::from(number * 16384)));
        sizes.push(reply.batch_size);
    }
    assert_eq!(sizes, [&[1][..], &[16; 16], &[7; 7]].concat());
}

async fn mixed_traffic_hits_the_cache_and_memory_stays_flat(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &embedder(1.0), "[batching]\n[padding]\nlengths = [4, 8, 16]");
    let warm = shop.server.device().await;
    let client = async |client: u64| {
        for round in 0..40 {
            let text = Text::new(client + round, 1 + (client + round) % 3, 1 + (client * 5 + round) % 16);
            assert!(text.embed(&model, 1.0).await.is_cache_hit);
        }
    };
    join_all((0..16).map(client)).await;
    let after = shop.server.device().await;
    let [before, now] = [&warm, &after].map(|device| {
        let cache = device.cache.unwrap();
        (cache.misses, cache.instantiations, cache.updates, device.tensors, device.memory.unwrap().used_bytes)
    });
    assert_eq!(before, now);
}

async fn a_bad_request_does_not_fail_its_batch(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &indirect_embedder(), BATCHED);
    let (mut jam, mut replies) = (Jam::start(&shop.connection).await, Vec::new());
    let mut texts = Vec::from_iter((0..9).map(|seed| Text::new(seed, 1, 2 + seed)));
    (texts[1].0[0][0], texts[4].0[0][1]) = (50, 777);
    for text in &texts {
        replies.push(jam.send(text.request(&model)).await);
    }
    drop(jam);
    for (position, (text, reply)) in texts.iter().zip(join_all(replies).await).enumerate() {
        match (position, reply.unwrap()) {
            (1, reply) => drop(assert_refused(reply, Reason::IndexOutOfRange, "index 50")),
            (4, reply) => drop(assert_refused(reply, Reason::IndexOutOfRange, "index 777")),
            (5.., Ok(reply)) => assert_eq!((text.check(1.0, &reply), reply.batch_size), ((), 4)),
            (_, reply) => text.check(1.0, &reply.unwrap()),
        }
    }
    assert_eq!(shop.server.device().await.restarts, 0);
}

async fn without_padding_only_equal_shapes_share_a_run(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &embedder(1.0), "instances = 1\n[batching]");
    let (mut jam, mut replies) = (Jam::start(&shop.connection).await, Vec::new());
    let texts = Vec::from_iter(
        [1, 5, 6, 5, 6, 5].into_iter().zip(0..).map(|(length, seed)| Text::new(seed, 1, length)),
    );
    for text in &texts {
        replies.push(jam.send(text.request(&model)).await);
    }
    drop(jam);
    for ((text, reply), size) in texts.iter().zip(join_all(replies).await).zip([1, 3, 2, 3, 2, 3]) {
        let reply = reply.unwrap().unwrap();
        text.check(1.0, &reply);
        assert_eq!(reply.batch_size, size);
    }
}

async fn a_model_without_batching_runs_each_request_alone_and_reuses_its_instance(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &embedder(1.0), "");
    assert!(!Text::new(0, 2, 7).embed(&model, 1.0).await.is_cache_hit);
    let before = shop.server.cache().await;
    for seed in 1..20 {
        assert!(Text::new(seed, 2, 7).embed(&model, 1.0).await.is_cache_hit);
    }
    let after = shop.server.cache().await;
    assert_eq!((after.instantiations, after.updates), (before.instantiations, before.updates));
    let replies = join_all((0..20).map(async |seed| Text::new(seed, 2, 7).embed(&model, 1.0).await)).await;
    assert!(replies.iter().all(|reply| reply.batch_size == 1));
}

async fn what_is_empty_or_larger_than_any_bucket_runs_as_it_is(backend: Backend) {
    let (_shop, model) = Shop::of(backend, "", &embedder(1.0), BATCHED);
    for (rows, length) in [(9, 3), (3, 17), (20, 40), (3, 0)] {
        assert!(!Text::new(1, rows, length).embed(&model, 1.0).await.is_cache_hit);
    }
    let none = filled(DType::I64, &[0, 3], 0.0);
    let reply = model.infer().input("input_ids", &none).input("attention_mask", &none).await.unwrap();
    assert_eq!(reply.get("tokens").unwrap().shape(), [0, 3, 4]);

    let any_width = Onnx::default().input("x", DType::F32, "batch length width").node("y Relu x").output("y");
    let (_shop, model) = Shop::of(backend, "", &any_width.file(), BATCHED);
    let endless = HostTensor::new::<f32>([1_u64 << 40, 3, 0], []).unwrap();
    assert_eq!(*model.infer().input("x", &endless).await.unwrap().get("y").unwrap(), endless);
}

async fn every_axis_of_the_length_is_padded_with_its_value_and_trimmed(backend: Backend) {
    let pairs = Onnx::default()
        .input("x", DType::F32, "batch length length")
        .node("twice Add x x")
        .node("most ReduceMax x keepdims=0")
        .output("twice")
        .output("most");
    let (shop, model) =
        Shop::of(backend, "", &pairs.file(), "[padding]\nlengths = [3]\nvalues = { x = -100 }");
    assert_eq!(shop.info("m").await.padded_lengths, [3]);
    let reply = model
        .infer()
        .input("x", &tensor(DType::F32, &[2, 2, 2], &[-1., -2., -3., -4., -5., -6., -7., -8.]))
        .await
        .unwrap();
    assert_eq!(
        *reply.get("twice").unwrap(),
        tensor(DType::F32, &[2, 2, 2], &[-2., -4., -6., -8., -10., -12., -14., -16.])
    );
    assert_eq!(reply.get("most").unwrap().to_f64_vec(), [-1.0]);
}

async fn callers_that_left_are_dropped_and_the_queue_is_bounded(backend: Backend) {
    let (shop, model) = Shop::of(backend, "--max-queued-commands 5", &embedder(1.0), BATCHED);
    let (mut jam, text, mut replies) = (Jam::start(&shop.connection).await, Text::new(0, 1, 3), Vec::new());
    for _ in 0..5 {
        replies.push(jam.send(text.request(&model)).await);
    }
    assert!(
        assert_refused(text.request(&model).await, Reason::QueueFull, "5 commands").retry_after().is_some()
    );
    replies.drain(1..4).for_each(|reply| reply.abort());
    jam.wait_for(2).await;
    replies.push(jam.send(text.request(&model)).await);
    drop(jam);
    let sizes = join_all(replies).await.into_iter().map(|reply| reply.unwrap().unwrap().batch_size);
    assert_eq!(Vec::from_iter(sizes), [1, 2, 2]);
}

async fn tensors_of_many_chunks_pass_through_a_small_arena(backend: Backend) {
    let (shop, model) = Shop::of(backend, "--arena 2MiB", &linear(64), "[batching]");
    let tensors = shop.server.device().await.tensors;
    let call = async |value: u8| {
        let reply = model.infer().input("x", &filled(DType::F32, &[20_000, 64], value.into())).await.unwrap();
        assert_eq!(*reply.get("y").unwrap(), filled(DType::F32, &[20_000, 64], 64.0 * f64::from(value)));
    };
    join_all((1..5).map(call)).await;
    shop.server.wait_until("their tensors are gone", |device| device.tensors == tensors).await;
}

#[tokio::test]
async fn a_long_request_takes_no_instance_from_the_others() {
    let (shop, model) = Shop::of(Backend::Cpu, "", &embedder(1.0), BATCHED);
    let (mut jam, zeros) = (Jam::start(&shop.connection).await, filled(DType::I64, &[1, 1_500_000], 0.0));
    let long = model.infer().input("input_ids", &zeros).input("attention_mask", &zeros).output("sum");
    let (long, mut replies) = (jam.send(long).await, Vec::new());
    for seed in 0..3 {
        replies.push(jam.send(Text::new(seed, 1, 3).request(&model)).await);
    }
    drop(jam);
    // Behind the long one, all three would have piled up.
    let sizes = join_all(replies).await.into_iter().map(|reply| reply.unwrap().unwrap().batch_size);
    assert_eq!(Vec::from_iter(sizes), [1, 2, 2]);
    assert_eq!(long.await.unwrap().unwrap().get("sum").unwrap().to_f64_vec(), [0.0; 4]);
}
