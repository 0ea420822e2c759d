//! Texts are packed into batches, and come out as each would alone.

use telegpu_client::{HostTensor, Reason, ServedModel};

use super::hub::{self, WIDTH, assert_near, embedding};
use super::{shop, text};
use crate::serving::{Jam, Shop};
use crate::support::{Backend, assert_refused, on_both_backends};

on_both_backends!(
    any_number_of_texts_come_back_in_their_order,
    waiting_texts_fill_a_batch_by_their_tokens,
    a_text_that_overflows_fails_alone,
    rows_may_be_padded_on_either_side,
);

fn row_request(model: &ServedModel, text: &str) -> telegpu_client::models::Infer {
    let ids = Vec::from_iter(hub::ids(text).into_iter().map(|id| id as i64));
    model.infer().input("input_ids", &HostTensor::new([1, ids.len()], ids).unwrap())
}

/// Makes the embedder one that was saved in f16, which is not tried against f32.
async fn save_in_f16(shop: &Shop) {
    let config =
        br#"{"model_type": "bert", "dtype": "float16", "num_hidden_layers": 1, "num_attention_heads": 1}"#;
    shop.write(&[("e/config.json", config)]);
    shop.connection.load_model("e", None).await.unwrap();
}

async fn any_number_of_texts_come_back_in_their_order(backend: Backend) {
    for (settings, count, tolerance) in [("", 2500, 1e-5), ("[batching]\nmax_batch_tokens = 20", 60, 5e-3)] {
        let shop = shop(backend, "", settings);
        if !settings.is_empty() {
            save_in_f16(&shop).await;
        }
        let texts = Vec::from_iter((0..count).map(|seed| text(seed, seed * 7 % 39)));
        let embeddings = shop.connection.model("e").embed(&texts).await.unwrap();
        assert_eq!(embeddings.vectors.dims(), [count, WIDTH]);
        assert_eq!(embeddings.tokens, texts.iter().map(|text| hub::ids(text).len() as u64).sum::<u64>());
        for (row, text) in embeddings.vectors.to_f64_vec().chunks(WIDTH).zip(&texts) {
            assert_near(row, &embedding(text), tolerance);
        }
    }
}

async fn waiting_texts_fill_a_batch_by_their_tokens(backend: Backend) {
    let shop = shop(backend, "--threads 1", "instances = 1\n[batching]\nmax_batch_tokens = 64");
    let model = shop.connection.model("e");
    let mut jam = Jam::start(&shop.connection).await;
    let mut waiting = Vec::new();
    // The first runs at once. Of the others, the one with 30 tokens no longer fits, and the one after it does.
    for tokens in [3, 40, 10, 30, 14] {
        let text = text(tokens, tokens - 2);
        waiting.push((tokio::spawn(row_request(&model, &text).into_future()), text));
        jam.wait_for(2 * waiting.len() as u64).await;
    }
    drop(jam);
    let mut sizes = Vec::new();
    for (reply, text) in waiting {
        let reply = reply.await.unwrap().unwrap();
        assert_near(&reply.get("embedding").unwrap().to_f64_vec(), &embedding(&text), 1e-5);
        assert!(reply.is_cache_hit);
        sizes.push(reply.batch_size);
    }
    assert_eq!(sizes, [1, 3, 3, 1, 3]);
}

async fn a_text_that_overflows_fails_alone(backend: Backend) {
    let shop = shop(backend, "--threads 1", "instances = 1");
    shop.write(&[("r/model.toml", b"precision = 'f16'"), ("r/config.json", &hub::files("r", false)[1].1)]);
    assert_refused(
        shop.connection.load_model("r", None).await,
        Reason::InvalidRequest,
        r#"set precision = "f32""#,
    );
    save_in_f16(&shop).await;
    let model = shop.connection.model("e");
    let mut jam = Jam::start(&shop.connection).await;
    let mut waiting = Vec::new();
    for text in ["a", "b c", "d overflow", "c"] {
        waiting.push((tokio::spawn(model.embed([text]).into_future()), text));
        jam.wait_for(2 * waiting.len() as u64).await;
    }
    drop(jam);
    for (reply, text) in waiting {
        match reply.await.unwrap() {
            reply if text.contains("overflow") => drop(assert_refused(reply, Reason::Overflow, "bf16")),
            reply => assert_near(&reply.unwrap().vectors.to_f64_vec(), &embedding(text), 5e-3),
        }
    }
}

async fn rows_may_be_padded_on_either_side(backend: Backend) {
    let shop = shop(backend, "", "");
    let model = shop.connection.model("e");
    let infer = async |ids: [i64; 8], mask: [i64; 8]| {
        let [ids, mask] = [ids, mask].map(|values| HostTensor::new([2, 4], values).unwrap());
        model.infer().input("input_ids", &ids).input("attention_mask", &mask).await
    };
    let ids = [1, 3, 2, -5, 99, 99, 1, 2];
    let reply = infer(ids, [1, 1, 1, 0, 0, 0, 1, 1]).await.unwrap();
    assert_near(
        &reply.get("embedding").unwrap().to_f64_vec(),
        &[embedding("a"), embedding("")].concat(),
        1e-5,
    );
    assert_refused(infer(ids, [1; 8]).await, Reason::IndexOutOfRange, "has -5; each must be from 0 to 7");
    assert_refused(
        infer(ids, [1, 1, 1, 0, 0, 0, 0, 0]).await,
        Reason::InvalidRequest,
        "every token of row 1",
    );
    assert_refused(infer(ids, [2; 8]).await, Reason::InvalidRequest, "other values than 0 and 1");
    assert_refused(
        row_request(&model, &text(0, 39)).await,
        Reason::ShapeMismatch,
        "is 41, and the longest that the model takes is 40",
    );
}
