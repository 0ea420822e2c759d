use futures_util::future::join_all;
use telegpu_client::{Connection, Credentials, DType, Reason};

use super::onnx::{embedder, linear};
use super::{BATCHED, Jam, Shop, Text, lab};
use crate::support::{Backend, assert_refused, filled, on_both_backends};

on_both_backends!(
    models_need_a_token_and_only_admins_change_them,
    weights_are_there_once_and_other_shapes_count_against_their_callers_quota,
    a_users_plans_do_not_evict_a_models,
    users_share_a_batch_and_its_bill,
    a_flood_does_not_keep_another_user_waiting_behind_it,
);

async fn models_need_a_token_and_only_admins_change_them(backend: Backend) {
    let (lab, text) =
        (lab(backend, &["root --admin", "ada"], &[("m.onnx", &embedder(1.0))]), Text::new(0, 1, 3));
    let (ada, nobody) =
        (lab.connection("ada"), Connection::with(&lab.daemon.address, &Credentials::default()).unwrap());
    assert_refused(text.request(&nobody.model("m")).await, Reason::Unauthenticated, "wants a token");
    assert_refused(nobody.models().await, Reason::Unauthenticated, "wants a token");
    assert_refused(ada.load_model("m", None).await, Reason::PermissionDenied, "only an admin");
    assert_refused(ada.unload_model("m").await, Reason::PermissionDenied, "only an admin");
    text.embed(&ada.model("m"), 1.0).await;
    lab.connection("root").unload_model("m").await.unwrap();
    assert_eq!(ada.models().await.unwrap()[0].version, None);
}

async fn weights_are_there_once_and_other_shapes_count_against_their_callers_quota(backend: Backend) {
    let lab =
        lab(backend, &["ada --memory 2MiB", "bob"], &[("m.onnx", &linear(1024)), ("m.toml", b"[batching]")]);
    let used = async || lab.connection("bob").devices().await.unwrap()[0].memory.unwrap().used_bytes;
    let call = async |user, rows| {
        lab.connection(user).model("m").infer().input("x", &filled(DType::F32, &[rows, 1024], 1.0)).await
    };
    let before = used().await;
    for user in ["ada", "bob"] {
        assert_eq!(call(user, 3).await.unwrap().get("y").unwrap().to_f64_vec(), [1024.0; 3 * 1024]);
    }
    assert_eq!(used().await, before);
    assert!(lab.connection("ada").usage().await.unwrap().users.iter().all(|user| user.memory_bytes == 0));
    assert_refused(call("ada", 300).await, Reason::QuotaExceeded, "2.0 MiB");
    call("bob", 300).await.unwrap();
    call("ada", 32).await.unwrap();
}

async fn a_users_plans_do_not_evict_a_models(backend: Backend) {
    let (shop, model) = Shop::of(backend, "--cache-plans 12", &embedder(1.0), BATCHED);
    let gpu = shop.server.client().await;
    for size in 1..=30 {
        let matrix = filled(DType::F32, &[size, size], 1.0);
        gpu.gemm(&matrix, &matrix).await.unwrap();
    }
    let before = shop.server.cache().await;
    assert_eq!(before.evictions, 30 - 12);
    for (rows, length) in [(1, 4), (8, 16)] {
        Text::new(0, rows, length).embed(&model, 1.0).await;
    }
    assert_eq!(shop.server.cache().await.misses, before.misses);
}

async fn users_share_a_batch_and_its_bill(backend: Backend) {
    let lab = lab(
        backend,
        &["ada", "bob", "eve", "idle"],
        &[("m.onnx", &embedder(1.0)), ("m.toml", BATCHED.as_bytes())],
    );
    let (mut jam, mut replies) = (Jam::start(&lab.connection("ada")).await, Vec::new());
    let texts = [("eve", Text::new(0, 1, 1)), ("ada", Text::new(1, 1, 4)), ("bob", Text::new(2, 3, 8))];
    for (user, text) in &texts {
        replies.push(jam.send(text.request(&lab.connection(user).model("m"))).await);
    }
    drop(jam);
    for (((_, text), reply), size) in texts.iter().zip(join_all(replies).await).zip([1, 4, 4]) {
        let reply = reply.unwrap().unwrap();
        text.check(1.0, &reply);
        assert_eq!(reply.batch_size, size);
    }
    let bills = Vec::from_iter(
        lab.connection("ada").usage().await.unwrap().users.iter().map(|user| user.device_time_ns),
    );
    assert!(bills[0] > 0 && bills[1].abs_diff(6 * bills[0]) <= 6 && bills[3] == 0, "{bills:?}");
}

async fn a_flood_does_not_keep_another_user_waiting_behind_it(backend: Backend) {
    let lab = lab(backend, &["ada", "hog"], &[("m.onnx", &embedder(1.0)), ("m.toml", BATCHED.as_bytes())]);
    let (mut jam, text, mut flood) =
        (Jam::start(&lab.connection("ada")).await, Text::new(0, 1, 4), Vec::new());
    // In the order of arrival, two full batches would leave the last request to run alone.
    for _ in 0..17 {
        flood.push(jam.send(text.request(&lab.connection("hog").model("m"))).await);
    }
    let late = jam.send(text.request(&lab.connection("ada").model("m"))).await;
    drop(jam);
    assert_eq!(late.await.unwrap().unwrap().batch_size, 8);
    assert_eq!(join_all(flood).await.pop().unwrap().unwrap().unwrap().batch_size, 1);
}
